// A whole Trimtab client, made from nothing but the files in protos/.

import { randomUUID } from "node:crypto";
import { hostname } from "node:os";
import { setTimeout as sleep } from "node:timers/promises";
import { fileURLToPath } from "node:url";

import grpc from "@grpc/grpc-js";
import protoLoader from "@grpc/proto-loader";

const PROTOS = fileURLToPath(new URL("../../protos", import.meta.url));
const REPORT_MS = 5000;
const CALL_MS = 10000;
// In a long outage the oldest steps are dropped, so that the job's memory does not fill.
const MAX_UNSENT_STEPS = 50000;
const { UNAVAILABLE, DEADLINE_EXCEEDED, RESOURCE_EXHAUSTED } = grpc.status;

const { Reports } = grpc.loadPackageDefinition(
  protoLoader.loadSync("trimtab/collector/v1/collector.proto", { includeDirs: [PROTOS] }),
).trimtab.collector.v1;

// The times have 19 digits, which only a BigInt holds. They are sent as text.
const UNIX_OFFSET_NS = BigInt(Date.now()) * 1_000_000n - process.hrtime.bigint();

/** One process of a run. It reports in the background, and no failure of its own reaches the job. */
export class Run {
  #client;
  #metadata = new grpc.Metadata();
  #memberId = randomUUID();
  #sequence = 0;
  #unsent = [];
  #exitCode = 0;
  #finishing = new AbortController();
  #reporting;

  /** The processes of one run share a `runId`, and each has a `rank` of its own. */
  constructor({ address, token, job, runId = randomUUID(), rank = 0 }) {
    this.#client = new Reports(address, grpc.credentials.createInsecure());
    this.#metadata.set("authorization", `Bearer ${token}`);
    const member = { id: this.#memberId, rank, owner: true, host: hostname(), pid: process.pid };
    this.#reporting = this.#report({ job, runId, member })
      .catch((error) => console.error(`trimtab: this run is not recorded: ${error.message}`))
      .finally(() => this.#client.close());
  }

  /** Runs and times one step. */
  async step(number, work) {
    const start = process.hrtime.bigint();
    const result = await work();
    this.#unsent.push({ number, start, duration: process.hrtime.bigint() - start });
    if (this.#unsent.length > MAX_UNSENT_STEPS) this.#unsent.splice(0, MAX_UNSENT_STEPS / 2);
    return result;
  }

  /** Sends the last steps and the outcome. */
  async finish(exitCode) {
    this.#exitCode = exitCode;
    this.#finishing.abort();
    await this.#reporting;
  }

  async #report(join) {
    const { signal } = this.#finishing;
    await this.#call("join", join);
    do {
      await sleep(REPORT_MS, null, { signal }).catch(() => {});
      // A report without steps is sent too. It tells a job that is stuck from one that has gone.
      const steps = this.#unsent.splice(0);
      await this.#call("report", {
        memberId: this.#memberId,
        sequence: ++this.#sequence,
        status: { noAutoTrace: true },
        batch: {
          clockOffsetNs: String(UNIX_OFFSET_NS),
          steps: {
            number: steps.map((step) => step.number),
            startNs: steps.map((step) => String(step.start)),
            durationNs: steps.map((step) => String(step.duration)),
          },
        },
      });
    } while (!signal.aborted || this.#unsent.length);
    await this.#call("leave", { memberId: this.#memberId, exitCode: this.#exitCode });
  }

  /** Repeats the call through an outage or an overload, unless the job is waiting to exit. */
  async #call(method, request) {
    for (;;) {
      try {
        return await new Promise((resolve, reject) => {
          const options = { deadline: Date.now() + CALL_MS };
          this.#client[method](request, this.#metadata, options, (error, reply) =>
            error ? reject(error) : resolve(reply),
          );
        });
      } catch (error) {
        const isShed = error.code === RESOURCE_EXHAUSTED && error.details.startsWith("overloaded");
        const mayPass = isShed || error.code === UNAVAILABLE || error.code === DEADLINE_EXCEEDED;
        if (!mayPass || this.#finishing.signal.aborted) throw error;
        await sleep(1000);
      }
    }
  }
}
