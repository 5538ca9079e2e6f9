/** Writes a ZIP file, since browsers block a page that starts many downloads. */

import { refusal } from "./api.js";

const CRC_TABLE = Int32Array.from({ length: 256 }, (_, byte) => {
  let crc = byte;
  for (let bit = 0; bit < 8; bit++) crc = (crc >>> 1) ^ (crc & 1 ? 0xedb88320 : 0);
  return crc;
});

/** @param {Blob} file */
async function crc32(file) {
  let crc = -1;
  for (const byte of new Uint8Array(await file.arrayBuffer())) {
    crc = (crc >>> 8) ^ (CRC_TABLE[(crc ^ byte) & 0xff] ?? 0);
  }
  return ~crc;
}

/**
 * The low and the high half of a field of 32 bits.
 * @param {number} value
 */
function halves(value) {
  return [value & 0xffff, value >>> 16];
}

/** @param {number} time Milliseconds since 1970. */
function dosTime(time) {
  const date = new Date(time);
  return [
    (date.getHours() << 11) | (date.getMinutes() << 5) | (date.getSeconds() >> 1),
    ((date.getFullYear() - 1980) << 9) | ((date.getMonth() + 1) << 5) | date.getDate(),
  ];
}

/**
 * The files are stored as they are, because pictures are compressed already.
 * @param {File[]} files Their names must differ.
 * @param {string} name
 */
export async function zipFile(files, name) {
  const entries = [];
  const directory = [];
  let offset = 0;
  for (const file of files) {
    const path = new TextEncoder().encode(file.name);
    const size = halves(file.size);
    const shared = [
      ...[20, 0x800, 0], // It needs version 2.0, has a name in UTF-8, and is not compressed.
      ...[...dosTime(file.lastModified), ...halves(await crc32(file))],
      ...[...size, ...size, path.length, 0],
    ];
    const header = Uint16Array.of(...halves(0x04034b50), ...shared);
    entries.push(header, path, file);
    const place = [0, 0, 0, ...halves(0), ...halves(offset)];
    directory.push(Uint16Array.of(...halves(0x02014b50), 20, ...shared, ...place), path);
    offset += header.byteLength + path.length + file.size;
  }
  if (offset >= 2 ** 32 || files.length >= 2 ** 16) {
    throw refusal("That is too much for one ZIP file. Select fewer results.");
  }
  const extent = [files.length, files.length, ...halves(new Blob(directory).size)];
  const end = Uint16Array.of(...halves(0x06054b50), 0, 0, ...extent, ...halves(offset), 0);
  return new File([...entries, ...directory, end], name, { type: "application/zip" });
}
