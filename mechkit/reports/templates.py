"""The package's Jinja templates."""


def fill(template: str, /, **values: object) -> str:
    """A filled template. In HTML, every value is escaped."""
    import jinja2  # only some commands need it

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("mechkit"),
        autoescape=jinja2.select_autoescape(["html.jinja"]),
        undefined=jinja2.StrictUndefined,
        keep_trailing_newline=True,
    )
    return environment.get_template(f"{template}.jinja").render(values)
