// Usage: node send.mjs http|proto|grpc ENDPOINT COMPRESSION RUNS
// Exports one small run at a time, and prints each trace id once its export has succeeded.
import { setTimeout as sleep } from "node:timers/promises";
import { ROOT_CONTEXT, trace } from "@opentelemetry/api";
import { TracerProvider } from "@opentelemetry/sdk-trace";

const [protocol, url, compression, runs] = process.argv.slice(2);
const { OTLPTraceExporter } = await import(`@opentelemetry/exporter-trace-otlp-${protocol}`);
const exporter = new OTLPTraceExporter({ url, compression });
const ended = [];
const collect = { onStart() {}, onEnd: (span) => ended.push(span), async forceFlush() {}, async shutdown() {} };
const tracer = new TracerProvider({ spanProcessors: [collect] }).getTracer("test");

for (let run = 0; run < Number(runs); run++) {
  const root = tracer.startSpan("agent", { attributes: { "gen_ai.operation.name": "invoke_agent" } });
  const attributes = { "gen_ai.operation.name": "chat", "gen_ai.usage.input_tokens": 25, note: "é".repeat(50_000) };
  tracer.startSpan("chat", { attributes }, trace.setSpan(ROOT_CONTEXT, root)).end();
  root.end();
  const result = await new Promise((resolve) => exporter.export(ended.splice(0), resolve));
  if (result.code !== 0) throw result.error;
  console.log(root.spanContext().traceId);
  await sleep(250);
}
await exporter.shutdown();
