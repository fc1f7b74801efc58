// Submit each POST form once, so that a double click does not run an action twice.
"use strict";
{
  const submittedForms = new Set();
  document.addEventListener("submit", (event) => {
    if (event.target.method !== "post") {
      return;
    }
    if (submittedForms.has(event.target)) {
      event.preventDefault();
    }
    submittedForms.add(event.target);
  });
  // The browser's Back button can restore this page without running the script again.
  window.addEventListener("pageshow", () => submittedForms.clear());
}
