// Predict an answer's length from Node.js:  node predict.js VERSION_FOLDER "Plan a week of dinners"
import { createHash } from "node:crypto";
import { realpathSync } from "node:fs";
import { readFile } from "node:fs/promises";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import { InferenceSession, Tensor, env } from "onnxruntime-web";

const LABELS = ["short", "medium", "long"];
env.wasm.numThreads = 1; // the model is too small to gain from more

/** Load a version's text.onnx. Returns an async function from a prompt to its prediction. */
export async function load(folder) {
  const manifest = JSON.parse(await readFile(join(folder, "manifest.json"), "utf8"));
  if (manifest.format_version !== 1 || manifest.variants?.text?.feature_set !== "utf8/1") {
    throw new Error(`${folder} is not in format 1 with a utf8/1 model, which is all that this client reads.`);
  }
  const model = await readFile(join(folder, "text.onnx"));
  if (createHash("sha256").update(model).digest("hex") !== manifest.files["text.onnx"].sha256) {
    throw new Error(`text.onnx in ${folder} does not match its hash. Pull the version again.`);
  }
  const session = await InferenceSession.create(model);

  return async (prompt) => {
    const utf8 = new TextEncoder().encode(prompt);
    const out = await session.run({ utf8: new Tensor("uint8", utf8, [utf8.length]) });
    return {
      label: LABELS[Number(out.label.data[0])],
      probabilities: [...out.probabilities.data],
      expected_tokens: out.expected_tokens.data[0],
      p90_tokens: out.p90_tokens.data[0],
    };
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
