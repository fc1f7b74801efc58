"""Drives the admin in Chromium. Set SCREENSHOTS to a directory to keep screenshots."""

import os
import socket
from contextlib import closing, contextmanager, suppress
from unittest import mock

from django.contrib.auth.models import Permission, User
from django.db import connections
from playwright.sync_api import expect, sync_playwright

from tests.conftest import require_programs
from tests.servers import find_free_port, wait_until
from tests.servers.base import find_program

MARKUP = "<img src=x onerror=\"document.title='run'\"><b>bold</b>"


def create_staff_user(*permissions):
    user = User.objects.create_user(
        f"operator{User.objects.count() + 1}", password="password", is_staff=True
    )
    user.user_permissions.set(Permission.objects.filter(codename__in=permissions))
    return user


class AdminBrowser:
    def __init__(self, page, base_url, app_label):
        self.page, self._base_url, self._app_label = page, base_url, app_label

    def log_in_staff(self, path, *permissions):
        self.open_page(path)
        self.page.fill("#id_username", create_staff_user(*permissions).username)
        self.page.fill("#id_password", "password")
        with self.page.expect_navigation():
            self.page.click("[type=submit]")

    def open_page(self, path):
        self.page.goto(f"{self._base_url}/admin/{self._app_label}/{path}")

    def click_button(self, label):
        self.page.locator("#content").get_by_role("button", name=label, exact=True).click()

    def click_button_twice(self, label):
        """Post a form twice, as a double click does when the browser drops the first response."""
        button = self.page.locator("#content").get_by_role("button", name=label, exact=True)
        button.evaluate("""button => fetch(button.form.getAttribute("action") ?? "", {
            method: "POST", body: new FormData(button.form, button), redirect: "manual",
        }).then(() => null)""")
        self.page.context.clear_cookies(name="messages")
        button.click()

    def click_link(self, text):
        self.page.locator("#main").get_by_role("link", name=text).first.click()

    def search_list(self, term):
        self.page.fill("#searchbar", term)
        with self.page.expect_navigation():
            self.page.press("#searchbar", "Enter")

    def run_list_action(self, action, *, every_page=False):
        self.page.check("#action-toggle")
        if every_page:
            self.page.click(".actions .question a")
        self.page.select_option("[name=action]", action)
        self.page.click("button[name=index]")

    def assert_text(self, selector, text):
        expect(self.page.locator(selector)).to_contain_text(text, timeout=30_000)

    def save_screenshot(self, name):
        if directory := os.environ.get("SCREENSHOTS"):
            self.page.screenshot(
                path=f"{directory}/{self._app_label}-{name}.png", animations="disabled"
            )


@contextmanager
def open_admin_browser(app, processes, **env):
    """Serve the project from another process, and open a browser on one app's admin."""
    with require_programs():
        chromium = find_program("chromium", "chromium")
    address = f"127.0.0.1:{(port := find_free_port())}"
    processes.start_command("runserver", "--noreload", "--insecure", address, **env)
    wait_until(lambda: _is_listening(port), 60)
    with (
        # Playwright runs an event loop on this thread, so Django would refuse to query.
        mock.patch.dict(os.environ, DJANGO_ALLOW_ASYNC_UNSAFE="true"),
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=chromium) as browser,
    ):
        page = browser.new_page(viewport={"width": 1440, "height": 900})
        # Django stores connections per event loop, so this one may have an earlier test's.
        connections["default"] = connections.create_connection("default")
        with closing(connections["default"]):
            yield AdminBrowser(page, f"http://{address}", app)


def _is_listening(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True
