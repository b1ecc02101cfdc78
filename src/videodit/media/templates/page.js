// The visible videos of a clip follow the first of them, and all start again when it ends.
for (const clip of document.querySelectorAll(".clip")) {
  const [seed, button, slider] = ["select", "button", "input"].map((tag) => clip.querySelector(tag));
  const shown = () => [...clip.querySelectorAll("figure:not([hidden]) video[src]")];
  let playing = true;
  let now = 0;

  const goTo = (time) => {
    now = time || 0;
    for (const video of clip.querySelectorAll("video")) video.pause();
    for (const video of shown()) {
      video.currentTime = now;
      if (playing) video.play().catch(() => {}); // a pause may interrupt it
    }
    if (button) button.textContent = playing ? "Pause" : "Play";
  };
  if (seed) {
    seed.onchange = () => {
      for (const figure of clip.querySelectorAll("[data-seed]")) {
        figure.hidden = figure.dataset.seed !== seed.value;
      }
      goTo(0);
    };
    seed.onchange();
  }
  if (!button) continue;

  // A long run has more videos than a browser can hold, so only those in view are loaded.
  const inView = new IntersectionObserver((entries) => {
    for (const { target: video, isIntersecting } of entries) {
      if (isIntersecting) video.src = video.dataset.src;
      else if (video.src) {
        video.style.aspectRatio = video.videoWidth / video.videoHeight;
        video.removeAttribute("src");
        video.load();
      }
    }
    goTo(now);
  });
  for (const video of clip.querySelectorAll("video[data-src]")) inView.observe(video);

  button.onclick = () => {
    playing = !playing;
    goTo(shown()[0]?.currentTime);
  };
  slider.oninput = () => {
    playing = false;
    goTo(slider.value * shown()[0]?.duration);
  };
  const follow = () => {
    const [first, ...rest] = shown().filter((video) => !video.error);
    if (playing && first?.ended) goTo(0);
    else if (playing && first?.duration && !first.seeking) {
      now = first.currentTime;
      slider.value = now / first.duration;
      for (const video of rest) {
        if (Math.abs(now - video.currentTime) > 0.08 && !video.seeking) video.currentTime = now;
      }
    }
    requestAnimationFrame(follow);
  };
  follow();
}

// The page of a run under way reloads itself, unless its reader is in the middle of something.
if (document.querySelector("[data-unfinished]")) {
  setInterval(() => {
    const isPaused = [...document.querySelectorAll("button")].some((b) => b.textContent === "Play");
    const isScrolled = document.querySelector(".steps")?.scrollLeft;
    if (!isPaused && !isScrolled && getSelection().isCollapsed) location.reload();
  }, 30000);
}
