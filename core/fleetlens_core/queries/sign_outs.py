"""The `sign_outs` table: the browser sessions that were ended before they expired."""

from fleetlens_core.model import Row
from fleetlens_core.store import Store, Values


class SignOut(Row, kw_only=True):
    session: str
    expires_at: int
    """When the session would have ended anyway, at the latest."""


def add_sign_out(store: Store, sign_out: SignOut) -> None:
    store.insert("sign_outs", [sign_out])


def is_signed_out(store: Store, session: str, limits: Values = None) -> bool:
    sql = "SELECT 1 FROM sign_outs WHERE session = {session:String} LIMIT 1"
    return bool(store.rows(sql, {"session": session}, limits))
