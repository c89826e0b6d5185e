// The manifest as a file: written for `ovdu unlearn`, and read back as this page or a spreadsheet saved it.
"use strict";
const PILES = ["forget", "unsure", "retain"];
const HEADER_WITHIN_LINES = 20;

function manifestText(table) {
  const quoted = value => /[",\r\n]/.test(value) ? `"${value.replaceAll('"', '""')}"` : value;
  return table.map(row => `${row.map(String).map(quoted).join(",")}\r\n`).join("");
}

function parseTable(text, delimiter) {
  const cell = new RegExp(`(?: *"([^"]*(?:""[^"]*)*)"|(?! *") *([^${delimiter}\\r\\n]*))([${delimiter}]|\\r\\n?|\\n|$)`, "y");
  const table = [[]];
  while (cell.lastIndex < text.length) {
    const found = cell.exec(text);
    if (!found) throw new Error(`row ${table.length} has a stray quote`);
    table.at(-1).push(found[1]?.replaceAll('""', '"') ?? found[2]);
    if (found[3] !== delimiter) table.push([]);
  }
  return table;
}

const plain = text => text.toLowerCase().replace(/[\s_]/g, "");

/** Each row's path, pile, score and words. A title may stand above the header. */
function readManifest(text) {
  for (const line of [...text.slice(0, 2 ** 16).matchAll(/[^\r\n]+/g)].slice(0, HEADER_WITHIN_LINES)) {
    for (const delimiter of ",;\t|") {
      const names = line[0].replaceAll('"', "").split(delimiter).map(plain);
      if (!names.includes("path") || !names.includes("domain")) continue;
      const [header, ...rows] = parseTable(text.slice(line.index), delimiter), keys = header.map(plain);
      if (keys.indexOf("domain") !== keys.lastIndexOf("domain")) throw new Error("it has two columns called domain");
      return rows.flatMap((cells, index) => {
        const [path, domain, score, sortedBy, describe] = ["path", "domain", "score", "sortedby", "describe"].map(key => cells[keys.indexOf(key)] ?? "");
        const pile = plain(domain) || "unsure";
        if (!path.trim() || pile === "domain") return [];
        if (!PILES.includes(pile)) throw new Error(`row ${index + 2} has the pile “${domain}”, and not ${PILES.join(", ")}`);
        return {path, pile, describe, sortedBy: plain(sortedBy), score: parseFloat(score.replace(",", ".").replace("−", "-").replace("'", ""))};
      });
    }
  }
  throw new Error("it has no columns called path and domain");
}
