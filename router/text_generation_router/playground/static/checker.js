// Checks one part of the request once its author pauses.

import { Fault } from "./json.js";
import { Refusal, check } from "./server.js";

const PAUSE_MS = 250;

/**
 * Returns the function to call after each edit. `read` gives the part's parameters or throws a Fault, and
 * `show` gets that Fault, a Refusal, or null. A newer edit hangs up on the last check, which ends its compile.
 */
export function checker(read, show) {
  let timer, last;

  async function run(signal) {
    let problem = null;
    try {
      const parameters = read();
      if (Object.keys(parameters).length) await check(parameters, signal);
    } catch (error) {
      if (!(signal.aborted || error instanceof Fault || error instanceof Refusal)) throw error;
      problem = error;
    }
    if (!signal.aborted) show(problem);
  }

  return (pause = PAUSE_MS) => {
    clearTimeout(timer);
    last?.abort();
    last = new AbortController();
    timer = setTimeout(run, pause, last.signal);
  };
}

/** Whether the input is to blame, and not the connection or the server's load. */
export const blamesInput = (problem) => problem instanceof Fault || [400, 413, 422].includes(problem.status);

export const describe = (problem) => (blamesInput(problem) ? "" : "Not checked: ") + problem.message;
