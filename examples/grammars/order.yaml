type: object
properties:
  customer: {type: string, maxLength: 20}
  placed: {type: string, format: date}
  gift: {enum: [yes, no]}
  items:
    type: array
    minItems: 1
    items:
      type: object
      properties:
        dish: {enum: [crème brûlée, soup]}
        count: {type: integer, minimum: 1, maximum: 9}
      required: [dish, count]
required: [customer, placed, items]
