// The tokenizer of uncased BERT.

const PUNCTUATION = String.raw`\p{P}!-/:-@[-\x60{-~\p{Script=Han}`;
const WORD = new RegExp(`[${PUNCTUATION}]|[^${PUNCTUATION}\\s]+`, "gu");

/** The longest piece that the vocabulary has, again and again. A word that cannot be cut so is unknown. */
function piecesOf(word, vocabulary) {
  const pieces = [];
  for (let start = 0, end; start < word.length; start = end) {
    const piece = () => (start ? "##" : "") + word.slice(start, end);
    for (end = word.length; !vocabulary.has(piece()); end--) if (end === start + 1) return ["[UNK]"];
    pieces.push(piece());
  }
  return pieces;
}

/** The ids of at most `most` tokens. */
export function tokenize(text, vocabulary, most) {
  const words = text.toLowerCase().normalize("NFD").replace(/\p{Mn}/gu, "").match(WORD) ?? [];
  const pieces = words.flatMap((word) => piecesOf(word, vocabulary)).slice(0, most - 2);
  return ["[CLS]", ...pieces, "[SEP]"].map((piece) => vocabulary.get(piece));
}
