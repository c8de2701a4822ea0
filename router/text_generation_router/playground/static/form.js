// A form made of an object's JSON Schema. An empty field is left out of the request.

import { describe } from "./checker.js";
import { element, option, withCode } from "./dom.js";
import { Fault, Numeral, parse, write } from "./json.js";

const OTHERS = "other parameters";

export class Form {
  node = element("div");
  #fields = new Map();
  #problem = element("p", { className: "bad", role: "status" });

  /** `hints` adds to the schema's own descriptions, by name. */
  constructor(schema, hints = {}) {
    const grid = element("div", { className: "fields" });
    const properties = Object.entries(schema.properties ?? {});
    if (schema.additionalProperties) properties.push([OTHERS, { type: "object" }]);
    for (const [name, given] of properties) {
      const described = simplified(given, schema);
      const field = fieldFor(described);
      const required = Boolean(schema.required?.includes(name));
      Object.assign(field.input, { name, required });
      const hint = [required && "Required", hints[name] ?? described.description, field.hint].filter(Boolean);
      const small = element("small", {}, ...withCode(hint.join(" · ")));
      grid.append(element("label", { className: field.wide ? "wide" : "" }, name, field.input, small));
      this.#fields.set(name, field);
    }
    this.node.append(grid, this.#problem);
  }

  load(values) {
    for (const [name, { input, text }] of this.#fields) {
      input.value = Object.hasOwn(values, name) ? text(values[name]) : "";
    }
  }

  /** Throws a Fault. */
  read() {
    const values = new Map();
    for (const [name, { input, read }] of this.#fields) {
      if (input.value === "") continue;
      try {
        const value = read(input.value);
        if (name === OTHERS && !(value instanceof Map)) throw new Fault("expected a JSON object");
        for (const entry of name === OTHERS ? value : [[name, value]]) values.set(...entry);
      } catch (error) {
        throw error instanceof Fault ? new Fault(`\`${name}\`: ${error.message}`) : error;
      }
    }
    return values;
  }

  /** Shows a problem or none, and marks the first field that it names. */
  show(problem) {
    const names = [...(problem?.message.matchAll(/`([^`.]+)[`.]/g) ?? [])].map((found) => found[1]);
    const blamed = names.find((name) => this.#fields.has(name));
    for (const [name, { input }] of this.#fields) input.ariaInvalid = String(name === blamed);
    this.#problem.replaceChildren(...(problem ? withCode(describe(problem)) : []));
  }
}

/** Follows a reference, and takes "X or null" for X. */
function simplified(schema, root) {
  const { anyOf, $ref, ...rest } = schema;
  const options = anyOf?.filter((each) => each.type !== "null");
  if (options?.length === 1) return { ...simplified(options[0], root), ...rest };
  return { ...root.$defs?.[$ref?.split("/").pop()], ...rest };
}

function fieldFor(schema) {
  const preset = (schema.default ?? null) === null ? "" : write(schema.default);
  const line = (properties) => element("input", { autocomplete: "off", spellcheck: false, ...properties });
  const json = { read: (text) => parse(text).value, text: (value) => write(value) };
  const values = schema.type === "boolean" ? [true, false] : schema.enum;
  if (values) {
    const options = values.map((value) => option(write(value), typeof value === "string" ? value : write(value)));
    const input = element("select", {}, option("", preset ? `default (${preset})` : "default"), ...options);
    return { input, ...json };
  }
  if (schema.type === "string") {
    return { input: line({ placeholder: schema.default ?? "" }), read: String, text: String };
  }
  if (schema.type === "integer" || schema.type === "number") {
    return { input: line({ placeholder: preset }), read: numeral, text: String, hint: range(schema) };
  }
  const sample = schema.type === "array" ? (schema.items?.type === "string" ? '["one", "two"]' : "[…]") : "{…}";
  const hint = ["array", "object"].includes(schema.type) ? `A JSON ${schema.type}` : "JSON";
  return { input: line({ placeholder: preset || (schema.type ? sample : "") }), ...json, hint, wide: true };
}

function numeral(given) {
  const text = given.trim();
  if (/^-?(0|[1-9]\d*)$/.test(text)) return new Numeral(text); // a seed may have 64 bits
  if (text === "" || !Number.isFinite(Number(text))) throw new Fault("expected a number, such as 3 or 0.5");
  return Number(text);
}

/** Bounds that only keep a number within its type would be noise. */
function range(schema) {
  const telling = (bound) => bound === 0 || (Math.abs(bound) >= 1e-6 && Math.abs(bound) <= 1e6);
  if (telling(schema.minimum) && telling(schema.maximum)) return `${schema.minimum} to ${schema.maximum}`;
  const signs = { minimum: "≥", exclusiveMinimum: ">", maximum: "≤", exclusiveMaximum: "<" };
  const bounds = Object.entries(signs).filter(([keyword]) => telling(schema[keyword]));
  return bounds.map(([keyword, sign]) => `${sign}\u00a0${schema[keyword]}`).join(", ");
}
