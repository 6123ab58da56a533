import type { Json } from "./json";

/** The subset of JSON Schema that forms support. Anything else is edited as JSON. */
export type Schema = {
  $ref?: string;
  $defs?: Record<string, Schema>;
  type?: string;
  title?: string;
  description?: string;
  format?: string;
  default?: Json;
  enum?: Json[];
  const?: Json;
  anyOf?: Schema[];
  items?: Schema;
  properties?: Record<string, Schema>;
  required?: string[];
};

export type ResolvedSchema = Schema & { nullable?: boolean };

export function resolveSchema(schema: Schema, root: Schema): ResolvedSchema {
  const { $ref, anyOf, ...ownKeywords } = schema;
  if ($ref)
    return {
      ...resolveSchema(root.$defs?.[$ref.split("/").at(-1)!] ?? {}, root),
      description: undefined,
      ...ownKeywords,
    };
  if (!anyOf) return "const" in ownKeywords ? { ...ownKeywords, enum: [ownKeywords.const] } : ownKeywords;
  const options = anyOf.filter((option) => option.type !== "null");
  // A Decimal is a number or a string. Sent as a string, it loses no digits.
  const decimal = options.map((option) => option.type).join() === "number,string";
  const variantSchema = decimal
    ? { type: "string", format: "decimal" }
    : options.length === 1
      ? options[0]
      : {};
  return { ...resolveSchema(variantSchema, root), ...ownKeywords, nullable: options.length < anyOf.length };
}

export const isFile = (resolved: ResolvedSchema) => resolved.title === "File" && !!resolved.properties?.id;

/** Returns the initial value of an empty form for `schema`. */
export function createEmptyValue(schema: Schema, root: Schema): Json {
  const resolved = resolveSchema(schema, root);
  if (resolved.nullable || isFile(resolved)) return undefined;
  if (resolved.properties) {
    const requiredFields = Object.entries(resolved.properties).filter(([name]) =>
      resolved.required?.includes(name),
    );
    return Object.fromEntries(requiredFields.map(([name, field]) => [name, createEmptyValue(field, root)]));
  }
  return { array: [], boolean: false, object: {} }[resolved.type ?? ""];
}
