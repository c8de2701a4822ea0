"""Generated extraction tasks in natural text, with known answers.

A document is one sentence for each fact, in one of several phrasings, among sentences that hold a name or a
number of the same kind as an answer.
"""

import json
from dataclasses import dataclass
from typing import Any

from benchmarks.tasks.task import Task, Writer, closed_object

_GIVEN = "Maria James Aiko Tomas Priya Daniel Fatima Oliver Ingrid Carlos Naomi Henrik Leila Samuel"
_FAMILY = "Okafor Lindqvist Moreno Tanaka Fischer Patel Novak Haddad Brennan Costa Whitfield Dubois"
_CITIES = "Lisbon Oslo Denver Kyoto Glasgow Nairobi Toronto Seville Munich Adelaide Boston Krakow"
_PLACES = "Maple Harbour Juniper Orchard Kingfisher Willow Granite Meadow Chestnut Lantern Riverside"
_MAKES = "Nordic Atlas Summit Aurora Pioneer Falcon Horizon Vertex"
_GOODS = "desk lamp,coffee grinder,office chair,rain jacket,water filter,travel kettle,garden hose"
_TRADES = "data analyst,project manager,lab technician,sales engineer,graphic designer,pastry chef"


@dataclass(frozen=True)
class Field:
    description: str
    value: str | int | bool
    options: tuple[str, ...] = ()

    @property
    def type(self) -> str:
        return {str: "string", int: "integer", bool: "boolean"}[type(self.value)]

    def matches(self, given: Any) -> bool:
        """Strings may differ in case and in the spaces around them."""
        if isinstance(self.value, str):
            return isinstance(given, str) and given.strip().casefold() == self.value.casefold()
        return given == self.value


def _task(text: str, fields: dict[str, Field]) -> Task:
    """The prompt describes the fields, so a server that doesn't show the schema can do as well."""
    lines, properties = ["Extract the fields from the text as JSON."], {}
    for name, each in fields.items():
        form = {"enum": list(each.options)} if each.options else {}
        properties[name] = {"type": each.type, **form, "description": each.description}
        kind = " or ".join(map(json.dumps, each.options)) or each.type
        lines.append(f"{name} ({kind}): {each.description}")

    def judge(answer: dict[str, Any] | None) -> dict[str, bool]:
        return {name: each.matches((answer or {}).get(name)) for name, each in fields.items()}

    return Task(text, {"type": "json", "value": closed_object(properties)}, judge, "\n".join(lines))


class _Writer(Writer):
    def two(self, words: str, separator: str = " ") -> list[str]:
        return self.sample(words.split(separator), 2)

    def people(self) -> list[str]:
        return [
            f"{given} {family}" for given, family in zip(self.two(_GIVEN), self.two(_FAMILY), strict=True)
        ]

    def numbers(self, low: int, high: int) -> list[int]:
        return self.sample(range(low, high), 2)

    def flag(self) -> bool:
        return self.random() < 0.5

    def document(self, opening: str, *sentences: str) -> str:
        return " ".join([opening, *self.sample(sentences, len(sentences))])


def _order(w: _Writer) -> Task:
    (customer, clerk), (quantity, days), gift = w.people(), w.numbers(2, 40), w.flag()
    product = f"{w.choice(_MAKES.split())} {w.choice(_GOODS.split(','))}"
    methods = ("card", "cash", "voucher")
    method = w.choice(methods)
    text = w.document(
        w.one(
            f"{customer} ordered {quantity} units of the {product}.",
            f"We have an order for the {product} from {customer}, who wants {quantity} of them.",
            f"Please send the {product} to our customer {customer}, {quantity} pieces in all.",
        ),
        w.one(f"Payment was by {method}.", f"The customer chose to pay by {method}."),
        w.one("It is a gift, so wrap it.", "Gift wrapping was requested.")
        if gift
        else w.one("No gift wrapping is needed.", "Do not wrap it as a gift."),
        w.one(f"{clerk} took the call.", f"Our clerk {clerk} will pack it."),
        w.one(f"Delivery takes {days} days.", f"Returns are possible for {days} days."),
    )
    fields = {
        "customer": Field("the buyer's full name", customer),
        "product": Field("the product's name", product),
        "quantity": Field("units ordered", quantity),
        "payment": Field("how it is paid", method, methods),
        "gift_wrap": Field("whether to wrap it", gift),
    }
    return _task(text, fields)


def _booking(w: _Writer) -> Task:
    (guest, agent), (nights, floor), breakfast = w.people(), w.numbers(2, 15), w.flag()
    hotel = f"{w.choice(_PLACES.split())} {w.one('Park Hotel', 'House Inn', 'Grand Hotel', 'View Lodge')}"
    rooms = ("single", "double", "suite")
    room = w.choice(rooms)
    named = room if room == "suite" else f"{room} room"
    text = w.document(
        w.one(
            f"{guest} will stay at {hotel} for {nights} nights.",
            f"This confirms {nights} nights at {hotel} for {guest}.",
            f"Dear {guest}, we look forward to your {nights} nights at {hotel}.",
        ),
        w.one(f"We have reserved a {named} on floor {floor}.", f"A {named} is ready on level {floor}."),
        w.one("Breakfast is included.", "The rate covers breakfast every morning.")
        if breakfast
        else w.one("Breakfast is not included.", "The rate comes without breakfast."),
        w.one(f"The booking was made by travel agent {agent}.", f"Ask for {agent} at the front desk."),
    )
    fields = {
        "guest": Field("the guest's full name", guest),
        "hotel": Field("the hotel's name", hotel),
        "nights": Field("length of the stay", nights),
        "room": Field("the kind of room", room, rooms),
        "breakfast": Field("whether it is included", breakfast),
    }
    return _task(text, fields)


def _application(w: _Writer) -> Task:
    (applicant, referee), (years, weeks), relocates = w.people(), w.numbers(2, 20), w.flag()
    (position, former), (city, birthplace) = w.two(_TRADES, ","), w.two(_CITIES)
    text = w.document(
        w.one(
            f"My name is {applicant} and I am applying for the post of {position}.",
            f"I am {applicant}, and I would like to join you as a {position}.",
            f"Your opening for a {position} caught my eye. I am {applicant}.",
        ),
        w.one(f"I have {years} years of experience.", f"I have worked in the field for {years} years."),
        w.one(f"I was born in {birthplace} but live in {city}.", f"I moved from {birthplace} to {city}."),
        w.one("I am happy to relocate.", "Moving for the job is fine with me.")
        if relocates
        else w.one("I cannot relocate.", "I am not willing to move for the job."),
        w.one(f"{referee}, a {former}, can give a reference.", f"I could start in {weeks} weeks."),
    )
    fields = {
        "applicant": Field("the writer's full name", applicant),
        "position": Field("the job applied for", position),
        "city": Field("where the writer lives now", city),
        "years": Field("years of experience", years),
        "will_relocate": Field("whether the writer would move", relocates),
    }
    return _task(text, fields)


def _ticket(w: _Writer) -> Task:
    (reporter, engineer), (number, earlier), resolved = w.people(), w.numbers(1000, 9999), w.flag()
    levels = ("low", "medium", "high")
    level, former = w.sample(levels, 2)
    fault = w.one("the printer jams", "exports time out", "the screen flickers", "invoices are sent twice")
    text = w.document(
        w.one(
            f"Ticket {number} was opened by {reporter}, who says that {fault}.",
            f"{reporter} reports that {fault}; we filed this as ticket {number}.",
            f"According to {reporter}, {fault}. The ticket's number is {number}.",
        ),
        w.one(f"Its priority is {level}.", f"The priority was changed from {former} to {level}."),
        w.one("The problem has been fixed.", "It was resolved this morning.")
        if resolved
        else w.one("The problem has not been fixed yet.", "It is still unresolved."),
        w.one(f"It was assigned to {engineer}.", f"Our engineer {engineer} looked at the logs."),
        w.one(f"The office's extension is {earlier}.", f"An older ticket, {earlier}, is unrelated."),
    )
    fields = {
        "reporter": Field("full name of who reported it", reporter),
        "ticket": Field("this ticket's number", number),
        "priority": Field("its priority now", level, levels),
        "resolved": Field("whether it is fixed", resolved),
    }
    return _task(text, fields)


def _listing(w: _Writer) -> Task:
    (contact, tenant), (rent, deposit), pets = w.people(), w.numbers(500, 2500), w.flag()
    street, nearby = w.two(_PLACES)
    address = f"{w.randrange(2, 200)} {street} {w.one('Street', 'Avenue', 'Road', 'Lane')}"
    kinds = ("apartment", "house", "studio")
    kind = w.choice(kinds)
    text = w.document(
        w.one(
            f"A bright {kind} is for rent at {address}.",
            f"Now available at {address}: a quiet {kind}.",
            f"We are letting a renovated {kind}, whose address is {address}.",
        ),
        w.one(f"The rent is {rent} euros a month.", f"It costs {rent} euros per month."),
        w.one(f"The deposit is {deposit} euros.", f"Shops on {nearby} Square are close by."),
        w.one("Pets are welcome.", "You may bring a cat or a dog.")
        if pets
        else w.one("Pets are not allowed.", "Sorry, no pets."),
        w.one(f"Call {contact} for a viewing.", f"{tenant} is moving out; please contact {contact}."),
    )
    fields = {
        "address": Field("house number and street", address),
        "kind": Field("what is for rent", kind, kinds),
        "rent": Field("euros a month", rent),
        "pets": Field("whether they are allowed", pets),
        "contact": Field("full name of whom to call", contact),
    }
    return _task(text, fields)


def extraction(w: Writer) -> Task:
    return w.choice((_order, _booking, _application, _ticket, _listing))(_Writer(w.random()))
