// The page's actions apply to the stored subscription, so they are refused while the form differs.
"use strict";
document.addEventListener("DOMContentLoaded", () => {
  const actions = document.getElementById("page-actions");
  const form = document.getElementById("subscription_form");
  if (!actions || !form) {
    return;
  }
  const isEdited = (field) =>
    field.options
      ? [...field.options].some((option) => option.selected !== option.defaultSelected)
      : field.value !== field.defaultValue;
  const notice = document.createElement("p");
  notice.id = "unsaved-changes";
  notice.className = "errornote";
  notice.setAttribute("role", "alert");
  notice.textContent = "Save your changes first. These buttons use the saved subscription.";

  actions.addEventListener("submit", (event) => {
    const fields = [...form.querySelectorAll("input[type=text], textarea, select")];
    // A form that shows an error holds values that were not saved.
    if (fields.some(isEdited) || form.querySelector(".errornote")) {
      event.preventDefault();
      event.stopPropagation();
      actions.after(notice);
    }
  });
});
