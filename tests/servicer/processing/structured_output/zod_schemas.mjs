// Writes zod_schemas.json: each entry is a schema as zod gives it, and a value that zod accepts.
// npm install zod@4 zod3@npm:zod@3 zod-to-json-schema && node zod_schemas.mjs > zod_schemas.json
import { z as z4 } from "zod";
import { z as z3 } from "zod3";
import { zodToJsonSchema } from "zod-to-json-schema";

function shapes(z) {
  const point = z.object({ x: z.number(), y: z.number() });
  const tree = z.object({ name: z.string(), kids: z.array(z.lazy(() => tree).describe("A child")) });
  const cat = z.object({ kind: z.literal("cat"), lives: z.number().int().min(1).max(9) });
  const dog = z.object({ kind: z.literal("dog"), good: z.boolean() });
  return {
    email: [z.string().email(), "ada@example.com"],
    url: [z.string().url(), "https://example.com/a"],
    uuid: [z.string().uuid(), "123e4567-e89b-42d3-a456-426614174000"],
    cuid: [z.string().cuid2(), "tz4a98xxat96iws9zmbrgj3a"],
    datetime: [z.string().datetime(), "2026-02-28T10:00:00Z"],
    duration: [z.string().duration(), "P3DT4H"],
    base64: [z.string().base64(), "YWJj"],
    emoji: [z.string().emoji(), "🙂"],
    affixes: [z.string().startsWith("a/").endsWith(".ts"), "a/b.ts"],
    password: [z.string().min(8).regex(/^(?=.*\d)(?=.*[a-z]).+$/), "letters123"],
    price: [z.number().positive().multipleOf(0.01).max(Number.MAX_VALUE), 9.99],
    record: [z.record(z.string(), z.number()), { a: 1 }],
    keyed: [z.record(z.string().regex(/^[A-Z_]+$/), z.string()), { HOME: "x" }],
    tuple: [z.tuple([z.string(), z.number()]), ["a", 1]],
    union: [z.union([z.string(), z.array(z.string())]).nullish(), ["a"]],
    tagged: [z.discriminatedUnion("kind", [cat, dog]), { kind: "dog", good: true }],
    shared: [z.object({ from: point, to: point }), { from: { x: 1, y: 2 }, to: { x: 3, y: 4 } }],
    tree: [tree, { name: "a", kids: [{ name: "b", kids: [] }] }],
    never: [z.object({ old: z.never().optional(), now: z.any() }), { now: [1] }],
  };
}

const entries = [];
for (const [version, z, convert] of [[3, z3, zodToJsonSchema], [4, z4, z4.toJSONSchema]]) {
  for (const [name, [shape, value]] of Object.entries(shapes(z))) {
    const whole = z.object({ value: shape });
    const entry = [convert(whole), whole.parse({ value })];
    entries.push(`"zod${version}-${name}": ${JSON.stringify(entry)}`);
  }
}
console.log(`{\n${entries.join(",\n")}\n}`);
