// The card of sampling settings. Their types and bounds come from the server's OpenAPI description.

import { checker } from "./checker.js";
import { byId } from "./dom.js";
import { Form } from "./form.js";
import { write } from "./json.js";

const HINTS = {
  max_new_tokens: "The budget",
  temperature: "0 is greedy; the model's own if empty",
  seed: "Random if empty",
  top_k: "Keep the k best",
  top_p: "Probability to keep",
  min_p: "Share of the best",
  typical_p: "Typical share to keep",
  repetition_penalty: "1 is off",
  frequency_penalty: "For each use",
  presence_penalty: "For any use",
  min_new_tokens: "Before any end",
  on_length: "Cut off, or steer to an end",
  thinking_budget: "For models that think",
  watermark: "Favour green lists",
  stop: "Texts that end the answer",
  logit_bias: "Token ids and what to add",
};

export class Sampling {
  #card = byId("sampling");
  #form;
  #check = checker(
    () => this.read(),
    (problem) => this.#show(problem),
  );

  constructor(description) {
    const { properties } = description.components.schemas.GenerateParameters;
    const offered = Object.keys(HINTS).map((name) => [name, properties[name]]);
    this.#form = new Form({ properties: Object.fromEntries(offered) }, HINTS);
    this.#card.append(this.#form.node);
    this.#card.addEventListener("input", () => this.#check());
  }

  load(values) {
    this.#form.load(values);
    this.recheck();
  }

  /** The request's fields. Throws a Fault. */
  read() {
    return Object.fromEntries(this.#form.read());
  }

  recheck() {
    this.#check(0);
  }

  #show(problem) {
    this.#form.show(problem);
    const set = problem ? [] : Object.entries(this.read()).map(([name, value]) => `${name} ${write(value)}`);
    const digest = this.#card.querySelector(".digest");
    digest.textContent = problem ? "Has a problem" : set.join(" · ") || "Defaults";
    digest.classList.toggle("bad", Boolean(problem));
  }
}
