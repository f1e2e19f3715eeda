// Usage: node train.js JOB STEPS [STEP_THAT_HANGS]

import { setTimeout as sleep } from "node:timers/promises";

import { Run } from "./trimtab.js";

const [job = "examples/node", steps = 200, hangsAt] = process.argv.slice(2);
const run = new Run({
  address: process.env.TRIMTAB_COLLECTOR_ADDR ?? "127.0.0.1:8900",
  token: process.env.TRIMTAB_TOKEN,
  job,
});

try {
  for (let number = 1; number <= Number(steps); number++) {
    await run.step(number, () => (number === Number(hangsAt) ? new Promise(() => {}) : sleep(20)));
  }
} catch (error) {
  console.error(error);
  process.exitCode = 1;
}
await run.finish(process.exitCode ?? 0);
