// Writes dist/, which the daemon embeds. With --check it only fails if dist/ is stale.

import { existsSync, mkdirSync, readdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { basename } from "node:path";
import { build } from "esbuild";

const read = (path) => readFileSync(path, "utf8");

const { outputFiles, metafile } = await build({
  entryPoints: [
    { in: "src/main.tsx", out: "app" },
    { in: "src/styles/app.css", out: "app" },
    { in: "src/text/highlight.ts", out: "highlight" },
  ],
  external: ["./highlight.js"],
  outdir: "dist",
  bundle: true,
  minify: true,
  format: "esm",
  target: ["chrome123", "firefox120", "safari17.5"],
  legalComments: "none",
  metafile: true,
  write: false,
});

const files = new Map([
  ...outputFiles.map((file) => [basename(file.path), file.text]),
  ...["index.html", "icon.svg"].map((name) => [name, read(`src/${name}`)]),
  ["licenses.txt", licenses()],
]);

if (process.argv.includes("--check")) {
  const isStale = (name) => !existsSync(`dist/${name}`) || read(`dist/${name}`) !== files.get(name);
  const stale = [...new Set([...files.keys(), ...readdirSync("dist")])].filter(isStale);
  if (stale.length > 0) {
    console.error(`daemon/web/dist is stale (${stale.join(", ")}). Run \`make web\`.`);
    process.exit(1);
  }
} else {
  rmSync("dist", { recursive: true, force: true });
  mkdirSync("dist");
  for (const [name, text] of files) writeFileSync(`dist/${name}`, text);
}

/** The notices of the packages that have code in the bundle. */
function licenses() {
  const sources = Object.values(metafile.outputs).flatMap((output) => Object.keys(output.inputs));
  const packageOf = (path) => path.match(/^.*node_modules\/(@[^/]+\/)?[^/]+/)?.[0];
  const folders = [...new Set(sources.map(packageOf))].filter(Boolean).sort();
  const notices = folders.map((folder) => {
    const { name, version, license } = JSON.parse(read(`${folder}/package.json`));
    const file = readdirSync(folder).find((file) => /^licen[cs]e/i.test(file));
    // Some packages have their notices only at the top of each source file.
    const own = sources.filter((path) => packageOf(path) === folder).sort();
    const headers = own.map((path) => read(path).match(/^\/\/ Copyright.*\n(\/\/.*\n)*/)?.[0]);
    const text = file ? read(`${folder}/${file}`) : [...new Set(headers)].join("\n");
    if (!text.trim()) throw new Error(`${name} has no notice`);
    return `${name} ${version} (${license})\n\n${text.replace(/^\/\/ ?/gm, "").trim()}\n`;
  });
  const parts = ["cavvy's web console includes these libraries.\n", ...notices];
  return [...parts, read("../../LICENSE-APACHE")].join(`\n${"-".repeat(80)}\n`);
}
