"""Hands a message to the mail server."""

import ipaddress
import os
import smtplib
import ssl
from contextlib import suppress
from email.message import EmailMessage

from gputally.config.settings import Settings
from gputally.model.errors import SourceError

TIMEOUT_SECONDS = 30


class UnreachableError(SourceError):
    """No message would get through now, so the next need not be tried."""


def deliver(settings: Settings, message: EmailMessage) -> None:
    """Returns only if the server accepted the message."""
    server = f"{settings.smtp_server}:{settings.smtp_port}"
    try:
        session = _open(settings, server)
    except ssl.SSLCertVerificationError as error:
        raise UnreachableError(
            f"The certificate of {server} is not trusted ({error.verify_message}). Name its "
            "authority with smtp-ca-file, or set smtp-tls to unverified."
        ) from None
    except OSError as error:  # smtplib's and ssl's errors are all of this kind.
        raise UnreachableError(
            f"Cannot use the mail server {server}: {_said(error)}. Check the smtp-* settings."
        ) from None
    try:
        session.send_message(message)
    except OSError as error:
        raise SourceError(
            f"{server} refused the mail to {message['To']}: {_said(error)}."
        ) from None
    finally:
        with suppress(OSError):  # A failed goodbye does not undo an accepted message.
            session.quit()
        session.close()


def _open(settings: Settings, server: str) -> smtplib.SMTP:
    timeout = settings.timeout or TIMEOUT_SECONDS
    session = smtplib.SMTP(settings.smtp_server, settings.smtp_port, "localhost", timeout)
    try:
        assert session.sock
        session.local_hostname = os.uname().nodename  # The default waits for a DNS answer.
        session.ehlo()
        on_loopback = ipaddress.ip_address(session.sock.getpeername()[0]).is_loopback
        relaxed = settings.smtp_tls == "auto" and on_loopback
        if settings.smtp_tls != "off" and session.has_extn("starttls"):
            verified = settings.smtp_tls != "unverified" and not relaxed
            session.starttls(context=_context(settings, verified=verified))
        elif settings.smtp_tls != "off" and not relaxed:
            raise UnreachableError(
                f"{server} does not offer STARTTLS. To send in the clear, set smtp-tls to off."
            )
        password = os.environ.get("JOBSTATS_SMTP_PASSWORD") or settings.smtp_password
        if settings.smtp_user and password:
            _log_in(session, settings.smtp_user, password)
    except BaseException:
        session.close()
        raise
    return session


def _log_in(session: smtplib.SMTP, user: str, password: str) -> None:
    if not (user + password).isascii():
        raise UnreachableError("smtp-user and smtp-password must be ASCII. Change them.")
    session.login(user, password)


def _context(settings: Settings, *, verified: bool) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=settings.smtp_ca_file)
    if not verified:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    return context


def _said(error: OSError) -> str:
    if isinstance(error, smtplib.SMTPRecipientsRefused):
        code, text = next(iter(error.recipients.values()))
    elif isinstance(error, smtplib.SMTPResponseException):
        code, text = error.smtp_code, error.smtp_error  # type: ignore[assignment]
    else:
        return error.strerror or str(error)
    return f"{code} {text.decode(errors='replace') if isinstance(text, bytes) else text}"
