// Drives the run endpoint with the real AG-UI client. Each input line is a message; each output line a result.
import { createInterface } from "node:readline";
import { HttpAgent } from "@ag-ui/client";

const [url, authorization] = process.argv.slice(2);
const agent = new HttpAgent({ url, headers: { authorization }, threadId: "thread-1" });
const printLine = (value) => console.log(JSON.stringify(value));
console.warn = (...parts) => printLine({ warning: parts.join(" ") });

for await (const text of createInterface({ input: process.stdin })) {
  if (text) agent.addMessage({ id: crypto.randomUUID(), role: "user", content: text });
  await agent.runAgent({}, { onTextMessageContentEvent: ({ event }) => printLine({ delta: event.delta }) });
  printLine({ messages: agent.messages.map(({ role, content }) => [role, content ?? null]) });
}
