// The visible videos of a clip follow the first of them, and all start again when it ends.
for (const clip of document.querySelectorAll(".clip")) {
  const [seed, button, slider] = ["select", "button", "input"].map((tag) => clip.querySelector(tag));
  const shown = () => [...clip.querySelectorAll("figure:not([hidden]) video")];
  let playing = true;

  const goTo = (time) => {
    for (const video of clip.querySelectorAll("video")) video.pause();
    for (const video of shown()) {
      video.currentTime = time;
      if (playing) video.play().catch(() => {}); // a pause may interrupt it
    }
    if (button) button.textContent = playing ? "Pause" : "Play";
  };
  seed.onchange = () => {
    for (const figure of clip.querySelectorAll("[data-seed]")) {
      figure.hidden = figure.dataset.seed !== seed.value;
    }
    goTo(0);
  };
  seed.onchange();
  if (!button) continue;

  button.onclick = () => {
    playing = !playing;
    goTo(shown()[0].currentTime);
  };
  slider.oninput = () => {
    playing = false;
    goTo(slider.value * shown()[0].duration);
  };
  const follow = () => {
    const [first, ...rest] = shown();
    if (playing && first.ended) goTo(0);
    else if (playing && !first.seeking) {
      slider.value = first.currentTime / first.duration || 0;
      for (const video of rest) {
        const behind = first.currentTime - video.currentTime;
        if (Math.abs(behind) > 0.08 && !video.seeking) video.currentTime = first.currentTime;
      }
    }
    requestAnimationFrame(follow);
  };
  follow();
}
