// The card of the warpers that this server has, each with a form made of its parameter schema.

import { checker } from "./checker.js";
import { byId, element, withCode } from "./dom.js";
import { Form } from "./form.js";

export class Warpers {
  #card = byId("warpers");
  #entries;

  constructor(installed) {
    this.#entries = installed.map((warper) => new Entry(warper, () => this.#summarize()));
    this.#card.append(...this.#entries.map((entry) => entry.node));
    if (!installed.length) this.#card.append(element("p", { className: "hint" }, "This server has none."));
    this.#summarize();
  }

  /** `wanted` holds the parameters of each warper to turn on, by name. */
  load(wanted) {
    for (const entry of this.#entries) entry.load(wanted.get(entry.name));
    if (wanted.size) this.#card.open = true;
  }

  /** The request's fields. Throws a Fault. */
  read() {
    const warpers = this.#entries.flatMap((entry) => entry.read().warpers ?? []);
    return warpers.length ? { warpers } : {};
  }

  recheck() {
    for (const entry of this.#entries) entry.recheck();
  }

  #summarize() {
    const on = this.#entries.filter((entry) => entry.isOn).map((entry) => entry.name);
    const faulty = this.#entries.find((entry) => entry.problem);
    const digest = this.#card.querySelector(".digest");
    digest.textContent = faulty
      ? `${faulty.name} has a problem`
      : on.join(" · ") || `${this.#entries.length} installed, none chosen`;
    digest.classList.toggle("bad", Boolean(faulty));
  }
}

class Entry {
  problem = null;
  #box = element("input", { type: "checkbox" });
  #details;
  #form;
  #check;

  constructor({ name, description, parameters, every_request: always }, onChecked) {
    const [summary, ...rest] = description.split("\n\n");
    const note = always ? " The server applies it to every request; this adds it once more." : "";
    const hint = (text) => element("p", { className: "hint" }, ...withCode(text));
    this.name = name;
    this.#form = new Form(parameters);
    this.#details = element("div", { hidden: true }, ...rest.map(hint), this.#form.node);
    const title = element("label", { className: "switch" }, this.#box, name);
    this.node = element("div", { className: "warper" }, title, hint(summary + note), this.#details);
    this.#check = checker(
      () => this.read(),
      (problem) => {
        this.#form.show((this.problem = problem));
        onChecked();
      },
    );
    this.node.addEventListener("input", () => this.#edited());
  }

  get isOn() {
    return this.#box.checked;
  }

  load(values) {
    this.#box.checked = values !== undefined;
    this.#form.load(values ?? {});
    this.recheck();
  }

  read() {
    return this.isOn ? { warpers: [{ name: this.name, params: this.#form.read() }] } : {};
  }

  recheck() {
    this.#edited(0);
  }

  #edited(pause) {
    this.#details.hidden = !this.isOn;
    this.#check(pause);
  }
}
