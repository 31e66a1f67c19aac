// Predict an answer's length from Node.js:  node predict.js VERSION_FOLDER "Plan a week of dinners"
import { createHash } from "node:crypto";
import { realpathSync } from "node:fs";
import { readFile } from "node:fs/promises";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import { InferenceSession, Tensor, env } from "onnxruntime-web";
import { adjusted } from "./scales.js";

const LABELS = ["short", "medium", "long"];
const TEXTS = { "request/1": ["utf8", "system", "tools", "last_tools"], "utf8/1": ["utf8"] };
const [COUNTS, MAX_TOKENS] = [17, 14]; // their number, and the cap's place among them
env.wasm.numThreads = 1; // the model is too small to gain from more

/**
 * Load a version's request.onnx, or else its text.onnx. Returns an async function that takes a prompt, or
 * { utf8, system, tools, last_tools, counts, llm, thinking } of which only the first is needed.
 */
export async function load(folder, name) {
  const manifest = JSON.parse(await readFile(join(folder, "manifest.json"), "utf8"));
  const variant = name ? manifest.variants?.[name] : (manifest.variants?.request ?? manifest.variants?.text);
  if (manifest.format_version !== 1 || !TEXTS[variant?.feature_set]) {
    throw new Error(`${folder} is not in format 1 with a request/1 or utf8/1 model, which is all that this reads.`);
  }
  const model = await readFile(join(folder, variant.file));
  if (createHash("sha256").update(model).digest("hex") !== manifest.files[variant.file].sha256) {
    throw new Error(`${variant.file} in ${folder} does not match its hash. Pull the version again.`);
  }
  const session = await InferenceSession.create(model);

  return async (given) => {
    const request = typeof given === "string" ? { utf8: given } : given;
    const counts = Float32Array.from(request.counts ?? new Array(COUNTS).fill(0));
    const feed = session.inputNames.includes("counts") ? { counts: new Tensor(counts, [1, COUNTS]) } : {};
    for (const text of TEXTS[variant.feature_set]) {
      feed[text] = new Tensor("uint8", new TextEncoder().encode(request[text] ?? ""));
    }
    const out = await session.run(feed);
    const plain = {
      label: Number(out.label.data[0]),
      probabilities: [...out.probabilities.data],
      expected_tokens: out.expected_tokens.data[0],
      p90_tokens: out.p90_tokens.data[0],
    };
    const said = adjusted(plain, manifest, variant, { ...request, cap: counts[MAX_TOKENS] });
    return { ...said, label: LABELS[said.label] };
  };
}

if (process.argv[1] && realpathSync(process.argv[1]) === fileURLToPath(import.meta.url)) {
  const [folder, ...prompts] = process.argv.slice(2);
  if (prompts.length === 0) {
    console.error("Usage: node predict.js VERSION_FOLDER PROMPT...");
    process.exit(2);
  }
  try {
    const predict = await load(folder);
    for (const prompt of prompts) console.log(JSON.stringify(await predict(prompt)));
  } catch (error) {
    console.error(`Error: ${error.message}`);
    process.exit(1);
  }
}
