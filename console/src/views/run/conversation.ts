/** Reads a conversation through `GET /conversations/{id}`. */
import { get, path } from "../../lib/api";
import type { Json } from "../../lib/json";
import type { Failure } from "../../lib/types";

export type Message = {
  id: string;
  role: "user" | "assistant";
  text: string;
  files: Json[];
  at: string;
  is_human: boolean;
  author?: string | null;
  error?: Failure | null;
};
export type Conversation = {
  status: string;
  is_closed: boolean;
  is_human: boolean;
  messages: Message[];
  cursor: number;
  more: boolean;
  agent?: string | null;
  pending_tools?: string[];
};

/** Adds the new messages to `known`. A reveal is an audit record, so it is made only for new messages. */
export async function fetchConversation(id: string, reveal: boolean, known?: Conversation) {
  let conversation = known;
  do {
    const after = conversation?.cursor;
    let page = await get<Conversation>(path`/conversations/${id}`, { after });
    if (reveal && page.messages.length) page = await get(path`/conversations/${id}`, { after, reveal });
    conversation = { ...page, messages: [...(conversation?.messages ?? []), ...page.messages] };
  } while (conversation.more);
  return conversation;
}
