// Opens a page of examples/web, and gives what it shows once it has loaded.

export default async function (folder) {
  const frame = Object.assign(document.createElement("iframe"), { src: `${folder}/` });
  await new Promise((loaded) => (document.body.appendChild(frame).onload = loaded));
  const page = frame.contentDocument;
  const status = () => page.getElementById("status").textContent;
  while (/^(Loading|Reading)/.test(status())) await new Promise((resume) => setTimeout(resume, 50));
  const canvas = page.getElementById("painting");
  const pixels = canvas?.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data.buffer;
  const results = Array.from(page.querySelectorAll("li"), (item) => item.textContent);
  return { status: status(), results, colours: new Set(new Uint32Array(pixels)).size };
}
