"""Render the HTML templates of this package. All text is escaped."""

import jinja2


def render_template(file_name: str, **variables: object) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    html = environment.get_template(file_name).render(variables)
    # UTF-8 cannot encode lone surrogates, so they become character references.
    return html.encode(errors="xmlcharrefreplace").decode()
