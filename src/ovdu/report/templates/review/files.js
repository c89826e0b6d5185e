// Saving the review as a manifest, and adding a saved one to it.
// A page cannot learn whether a download arrived, so only the reviewer can say that the work is in a file.
let isInFile = recall("view").isInFile ?? true;

function correctedManifest() {
  const current = picture => isMoved(picture) ? {...picture.row, domain: picture.pile, sorted_by: "user"} : picture.row;
  return manifestText([columns, ...pictures.map(current).map(row => columns.map(name => row[name]))]);
}

/** Each save gets a new name. Otherwise the browser would add "(1)", and the command would name an older file. */
function save() {
  const now = new Date(), local = new Date(now - 60_000 * now.getTimezoneOffset());
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([correctedManifest()], {type: "text/csv"}));
  link.download = `corrected-${local.toISOString().slice(0, 19).replace(/[-:]/g, "").replace("T", "-")}.csv`;
  link.click();
  byId("saved-name").textContent = link.download;
  byId("saving").hidden = false;
  tell("");
  paint();
}

/** The file may come from an earlier sort. A label that agrees with the file's own score is not a correction. */
function isCorrection({pile, score, sortedBy}, picture) {
  const byScore = score >= 0 ? "forget" : score <= -unsureWithin ? "retain" : "unsure";
  const isByWords = sortedBy !== "label" && !Number.isNaN(score) && pile === byScore;
  return sortedBy === "user" || (pile !== picture.row.domain && !isByWords);
}

/** A file's corrections as [picture, pile], copies included, and how many of its pictures are not here. */
function readCorrections(text) {
  if (text.includes("\uFFFD") && !pictures.some(({row}) => row.path.includes("\uFFFD"))) throw new Error("it is not saved as UTF-8");
  const listed = readManifest(text), spelt = words => plain(words).replace(/^'/, "");
  const other = listed.find(({describe}) => describe && spelt(describe) !== spelt(pictures[0].row.describe));
  if (other) throw new Error(`it was sorted by other words, “${other.describe}”`);
  const evened = path => path.trim().normalize().replace(/\r\n?/g, "\n");
  const byPath = new Map([evened, String].flatMap(spelling => pictures.map(each => [spelling(each.row.path), each])));
  const pictureAt = path => byPath.get(path) ?? byPath.get(evened(path));
  if (!listed.some(({path}) => pictureAt(path))) throw new Error("it lists none of these pictures");
  const piles = new Map(), unknown = new Set();
  for (const row of listed) {
    const picture = pictureAt(row.path);
    if (!picture) unknown.add(row.path);
    if (!picture || !isCorrection(row, picture)) continue;
    const earlier = piles.get(picture.copies) ?? "unsure";
    if (earlier === "unsure") piles.set(picture.copies, row.pile);
    else if (row.pile !== earlier && row.pile !== "unsure") throw new Error(`it moves ${row.path}, or an exact copy, both to forget and to retain`);
  }
  return {corrections: [...piles].flatMap(([copies, pile]) => copies.map(copy => [copy, pile])), unknown: unknown.size};
}

/** A file says nothing of when its moves were made, so those made here stand until the reviewer says otherwise. */
function load(file, text) {
  let corrections, unknown;
  try {
    ({corrections, unknown} = readCorrections(text));
  } catch (error) {
    return tell(`Nothing was loaded from ${file.name}: ${error.message}.`);
  }
  const differing = corrections.filter(([picture, pile]) => picture.pile !== pile);
  const conflicts = differing.filter(([picture]) => wasChosen(picture));
  const added = move(differing.filter(([picture]) => !wasChosen(picture))).length, same = corrections.length - differing.length;
  const message = [
    `Added ${counted(added, "correction")} from ${file.name}.`,
    same && `The page already had ${same.toLocaleString("en")}.`,
    conflicts.length && `It differs on ${counted(conflicts.length, "picture")} that you moved here, and your moves were kept.`,
    unknown && `It also lists ${counted(unknown, "picture")} that this page lacks and will not save.`,
  ].filter(Boolean).join(" ");
  (added ? changed : tell)(message);
  byId("overrule").hidden = !conflicts.length;
  byId("overrule").onclick = () => changed(`Moved ${counted(move(conflicts).length, "picture")} as ${file.name} has it.`);
  paint();
}

byId("file").onchange = ({target}) => {
  const [file] = target.files, reader = new FileReader();  // unlike file.text(), it reads Excel's UTF-16
  reader.onloadend = () => load(file, reader.result ?? "");
  if (file) reader.readAsText(file);
  target.value = "";
};
onbeforeunload = event => { if (!isInFile && pictures.some(isMoved)) event.preventDefault(); };
