def click_button(container, name):
    container.get_by_role("button", name=name, exact=True).click()


def get_region(page, name):
    return page.get_by_role("region", name=name)


def get_row(page, text):
    """Skips the row that the timeline adds when a slow machine delays a step."""
    return page.locator("[data-row]", has_text=text, has_not_text="queued for a worker")
