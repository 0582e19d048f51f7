// A meadow in the wind, to paint until the visitor brings something else.

/** The same number in 0..1 for the same whole numbers. */
const chance = (n, salt) => Math.abs(Math.sin(n * 12.9898 + salt * 78.233) * 43758.5453) % 1;

export function drawScene(pen, seconds) {
  const { width, height } = pen.canvas;
  const blob = (x, y, across, down, colour) => {
    pen.fillStyle = colour;
    pen.beginPath();
    pen.ellipse(x, y, across, down, 0, 0, 7);
    pen.fill();
  };
  const sky = pen.createLinearGradient(0, 0, 0, height * 0.6);
  ["#4a7fc1", "#a9c7e2", "#fbd9a5"].forEach((colour, n) => sky.addColorStop(n / 2, colour));
  pen.fillStyle = sky;
  pen.fillRect(0, 0, width, height);
  blob(width * 0.72, height * 0.3, 38, 38, "#fff3c4");
  for (let n = 0; n < 90; n++) {
    const x = (((n % 5) * 210 + chance(n, 1) * 130 + seconds * 9) % (width + 200)) - 100;
    blob(x, 35 + (n % 5) * 19 + chance(n, 2) * 26, 26, 11, `hsl(25 60% ${86 + chance(n, 3) * 14}% / 0.55)`);
  }
  ["#8195b5", "#5f8a8b", "#5c8f52", "#6f9e3f"].forEach((colour, ridge) => {
    pen.fillStyle = colour;
    pen.beginPath();
    pen.moveTo(0, height);
    for (let x = 0; x <= width; x += 8) {
      const swell = Math.sin(x / (90 + 40 * ridge) + ridge * 2) * 22 + Math.sin(x / 23 + ridge) * (6 - 2 * ridge);
      pen.lineTo(x, height * (0.44 + 0.07 * ridge) + swell);
    }
    pen.lineTo(width, height);
    pen.fill();
  });
  pen.fillStyle = "#4b3621";
  pen.fillRect(width * 0.5, height * 0.42, 12, height * 0.32);
  for (let n = 0; n < 420; n++) {
    const [angle, reach] = [chance(n, 4) * 6.3, Math.sqrt(chance(n, 5)) * 70];
    const x = width * 0.5 + 6 + Math.cos(angle) * reach * 1.2 + Math.sin(seconds * 1.5 + n) * 2;
    const y = height * 0.38 + Math.sin(angle) * reach * 0.8;
    blob(x, y, 7, 5, `hsl(${85 + chance(n, 6) * 40} 45% ${22 + chance(n, 7) * 25}%)`);
  }
  for (let n = 0; n < 1500; n++) {
    const near = n / 1500;
    const x = chance(n, 8) * width + Math.sin(seconds * 2 + chance(n, 8) * 9) * 5 * near;
    const y = height * (0.7 + 0.32 * near * near);
    if (n % 9) blob(x, y, 1 + near, 3 + 12 * near, `hsl(${70 + chance(n, 9) * 40} 50% ${30 + chance(n, 10) * 25}%)`);
    else blob(x, y - 10 * near, 2 + 7 * near, 2 + 5 * near, n % 2 ? "#e03a2a" : "#fbe9a0");
  }
}
