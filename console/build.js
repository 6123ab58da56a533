// Builds the files that ship in the wheel. With --check, fails if the committed ones are out of date.
import { mkdirSync, readFileSync, readdirSync, rmSync, writeFileSync, existsSync } from "node:fs";
import { basename, join } from "node:path";
import { build } from "esbuild";

const OUTPUT_DIRECTORY = "../layers/python/handrail/api/console";

const { outputFiles } = await build({
  entryPoints: [
    { in: "src/main.tsx", out: "app" },
    { in: "src/styles/app.css", out: "app" },
    { in: "src/index.html", out: "index" },
    { in: "src/icon.svg", out: "icon" },
  ],
  loader: { ".html": "copy", ".svg": "copy" },
  bundle: true,
  minify: true,
  format: "esm",
  legalComments: "none",
  banner: { js: "/* Built from console/src. The libraries' licences are in LICENSES.txt. */" },
  outdir: OUTPUT_DIRECTORY,
  write: false,
});

function collectLicences() {
  const { packages } = JSON.parse(readFileSync("package-lock.json", "utf8"));
  return Object.entries(packages)
    .filter(([directory, { dev }]) => directory && !dev)
    .map(([directory, { version }]) => {
      const file = readdirSync(directory).find((name) => /^licen[cs]e/i.test(name));
      return `${directory.replace("node_modules/", "")} ${version}\n\n${readFileSync(join(directory, file), "utf8")}`;
    })
    .join(`\n${"=".repeat(80)}\n`)
    .replaceAll("\r", "");
}

const files = new Map(outputFiles.map(({ path, text }) => [basename(path), text]));
files.set("LICENSES.txt", collectLicences());

if (process.argv.includes("--check")) {
  const readCommitted = (name) =>
    existsSync(join(OUTPUT_DIRECTORY, name)) && readFileSync(join(OUTPUT_DIRECTORY, name), "utf8");
  const stale = [...new Set([...files.keys(), ...readdirSync(OUTPUT_DIRECTORY)])].filter(
    (name) => readCommitted(name) !== files.get(name),
  );
  if (stale.length) {
    console.error(`Out of date: ${stale.join(", ")}. Run "make console" and commit the result.`);
    process.exit(1);
  }
} else {
  rmSync(OUTPUT_DIRECTORY, { recursive: true, force: true });
  mkdirSync(OUTPUT_DIRECTORY, { recursive: true });
  for (const [name, text] of files) writeFileSync(join(OUTPUT_DIRECTORY, name), text);
}
