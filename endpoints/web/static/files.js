// Reading the files that a user has chosen.

const UTF_16 = { 0xff: "utf-16le", 0xfe: "utf-16be" }; // by the first byte of the byte order mark

/** Throws where `file.text()` would damage characters without a word. */
export async function readText(file) {
  const bytes = new Uint8Array(await file.arrayBuffer());
  try {
    return new TextDecoder(UTF_16[bytes[0]] ?? "utf-8", { fatal: true }).decode(bytes);
  } catch {
    throw new Error("It is not text in UTF-8 or UTF-16.");
  }
}

export function readDataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}
