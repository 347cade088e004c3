// Files that go with a message: each has a `name`, and its `text` or its `image` as a data URL.

import { element, iconButton } from "../dom.js";
import { readDataUrl, readText } from "../files.js";
import { bytes } from "../format.js";
import { speakingModel } from "../panel/speaker.js";

const LARGEST_TEXT = 4 * 2 ** 20; // bytes: about a million tokens
// Every turn sends all the chat's images again, so a photo is made smaller.
const LARGEST_UNSCALED = 2 ** 20;
const LONGEST_SIDE = 2048;
const SERVERS_FORMATS = ["image/png", "image/jpeg", "image/webp", "image/gif"];

/** Throws an error that says why a file cannot be attached. */
export async function readAttachment(file) {
  const isImage = file.type.startsWith("image/") && file.type !== "image/svg+xml";
  return { name: file.name, ...(isImage ? { image: await imageIn(file) } : { text: await textIn(file) }) };
}

async function textIn(file) {
  if (file.size > LARGEST_TEXT) throw new Error(`A text may have ${bytes(LARGEST_TEXT)} at most.`);
  const text = await readText(file);
  if (/^%PDF|\0/.test(text)) throw new Error("It is not plain text.");
  return text;
}

async function imageIn(file) {
  const model = speakingModel();
  if (model && !model.vision) {
    throw new Error(model.has_idle_tower ? `${model.id} reads images only with model.vision on.` : `${model.id} reads only text.`);
  }
  const picture = await createImageBitmap(file).catch(() => Promise.reject(new Error("The browser cannot read this image.")));
  return file.size <= LARGEST_UNSCALED && SERVERS_FORMATS.includes(file.type) ? readDataUrl(file) : scaled(picture);
}

function scaled(picture) {
  const scale = Math.min(1, LONGEST_SIDE / Math.max(picture.width, picture.height));
  const [width, height] = [picture.width, picture.height].map((side) => Math.ceil(side * scale));
  const canvas = element("canvas", { width, height });
  const context = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height); // JPEG would make what is transparent black
  context.drawImage(picture, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", 0.9);
}

/** The items of a list of files. With `onRemove`, each has a button for that. */
export function fileItems(files, onRemove) {
  return files.map((file) => {
    const { name, image } = file;
    const shown = image ? element("img", { src: image, alt: name, title: name }) : element("span", { title: name }, name);
    const remover = onRemove ? [iconButton("x", `Remove ${name}`, () => onRemove(file))] : [];
    return element("li", {}, shown, ...remover);
  });
}
