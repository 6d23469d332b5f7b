//! Tokens, get and put.

use std::ffi::{c_int, c_void};
use std::ptr::NonNull;

use verbus::{Access, Token, Transfer};

use crate::arguments::{countable, create, duration, give, required, slice};
use crate::client::verbus_client;
use crate::handles::{Lease, with};
use crate::region::verbus_span;
use crate::server::verbus_reply;
use crate::status::{Failure, Result, verbus_status};

/// One end of a connection between a client and a server, for get and put. Those of one connection
/// share its completions. It does not keep the connection open.
pub struct verbus_remote;

/// A span that one peer may get from or put into. Freeing it revokes the token, which is complete
/// when the region is free.
pub struct verbus_exposure;

/// The peer may get.
pub const VERBUS_READ: c_int = 1;
/// The peer may put.
pub const VERBUS_WRITE: c_int = 2;

/// Names an exposure to the peer that it was made for. Send these bytes in any message.
#[repr(C)]
pub struct verbus_token {
    pub bytes: [u8; 24],
}

/// One get or put of a batch.
#[repr(C)]
pub struct verbus_transfer {
    /// VERBUS_READ to get, or VERBUS_WRITE to put.
    pub direction: c_int,
    pub token: verbus_token,
    /// Into the exposed span, in bytes.
    pub offset: usize,
    /// Your own memory, which also gives the length.
    pub span: verbus_span,
}

/// The end of a get, a put or a batch. Its spans are no longer in use after VERBUS_OK.
#[repr(C)]
pub struct verbus_completion {
    /// On failure, verbus_last_error() has the cause.
    pub status: verbus_status,
    pub id: u64,
}

pub type verbus_on_completion =
    Option<unsafe extern "C" fn(context: *mut c_void, completion: *const verbus_completion)>;

/// # Safety
/// `token` is null or readable.
unsafe fn token_at(token: *const verbus_token) -> Result<Token> {
    // SAFETY: as the caller promises.
    let token = required("token", unsafe { token.as_ref() })?;
    Ok(Token::from_bytes(&token.bytes)?)
}

#[cold]
fn invalid(cause: std::fmt::Arguments<'_>) -> Failure {
    Failure::new(verbus_status::VerbusInvalid, cause)
}

impl verbus_transfer {
    fn resolve(&self) -> Result<Transfer> {
        let token = Token::from_bytes(&self.token.bytes)?;
        match self.direction {
            VERBUS_READ => Ok(Transfer::get(token, self.offset, self.span.to_write()?)),
            VERBUS_WRITE => self.span.to_put(token, self.offset),
            other => Err(invalid(format_args!(
                "a transfer's direction is VERBUS_READ or VERBUS_WRITE, not {other}"
            ))),
        }
    }
}

/// The connection that the client's next request would take. It fails unless that is up, so call
/// verbus_client_wait_for_server() first.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn verbus_client_remote(
    client: *mut verbus_client,
    remote: *mut *mut verbus_remote,
) -> c_int {
    let make = || {
        let mut lease = Lease::of(client)?;
        Ok(lease.typed::<verbus_client>()?.idle_mut()?.remote()?.into())
    };
    // SAFETY: the crate's contract.
    unsafe { create(remote, make) }
}

/// The connection on which a request came. Ask before you answer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn verbus_reply_remote(
    reply: *mut verbus_reply,
    remote: *mut *mut verbus_remote,
) -> c_int {
    let make = || {
        let mut lease = Lease::of(reply)?;
        Ok(lease.typed::<verbus_reply>()?.open()?.remote().into())
    };
    // SAFETY: the crate's contract.
    unsafe { create(remote, make) }
}

/// Lets the peer use `span`, and stores the token for it. `access` is VERBUS_READ, VERBUS_WRITE or
/// both. The span is in use until the exposure is freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn verbus_remote_expose(
    remote: *mut verbus_remote,
    span: verbus_span,
    access: c_int,
    token: *mut verbus_token,
    exposure: *mut *mut verbus_exposure,
) -> c_int {
    const BOTH: c_int = VERBUS_READ | VERBUS_WRITE;
    let make = || {
        let place = required("place for the token", NonNull::new(token))?;
        let mut lease = Lease::of(remote)?;
        let remote = lease.typed::<verbus_remote>()?;
        let exposure = match access {
            VERBUS_READ => remote.expose(span.to_read()?),
            VERBUS_WRITE => remote.expose_mut(span.to_write()?, Access::Write),
            BOTH => remote.expose_mut(span.to_write()?, Access::ReadWrite),
            other => {
                let cause =
                    format_args!("access is VERBUS_READ, VERBUS_WRITE or both, not {other}");
                return Err(invalid(cause));
            }
        }?;
        let bytes = exposure.token().to_bytes();
        // SAFETY: the crate's contract.
        unsafe { place.write(verbus_token { bytes }) };
        Ok(exposure.into())
    };
    // SAFETY: the crate's contract.
    unsafe { create(exposure, make) }
}

/// Stores the length of the span that a token names.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn verbus_token_len(token: *const verbus_token, len: *mut usize) -> c_int {
    crate::status::guarded(|| {
        let place = required("place for the length", NonNull::new(len))?;
        // SAFETY: the crate's contract.
        unsafe { place.write(token_at(token)?.len()) };
        Ok(0)
    })
}

/// Starts to fill `span` from the peer's memory, `offset` bytes into what `token` names. Never
/// waits. `id` may be null. Transfers are not ordered, among themselves or with messages.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn verbus_remote_get(
    remote: *mut verbus_remote,
    token: *const verbus_token,
    offset: usize,
    span: verbus_span,
    id: *mut u64,
) -> c_int {
    // SAFETY: the crate's contract.
    with(remote, |remote| unsafe {
        give(id, remote.get(token_at(token)?, offset, span.to_write()?)?)
    })
}

/// The same from `span` to the peer's memory. Wait for its completion before you tell the peer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn verbus_remote_put(
    remote: *mut verbus_remote,
    token: *const verbus_token,
    offset: usize,
    span: verbus_span,
    id: *mut u64,
) -> c_int {
    // SAFETY: the crate's contract.
    with(remote, |remote| unsafe {
        give(id, remote.batch([span.to_put(token_at(token)?, offset)?])?)
    })
}

/// Starts all of `count` transfers or none. They have one completion, with the first error.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn verbus_remote_batch(
    remote: *mut verbus_remote,
    transfers: *const verbus_transfer,
    count: usize,
    id: *mut u64,
) -> c_int {
    with(remote, |remote| {
        // SAFETY: the crate's contract.
        let transfers = unsafe { slice(transfers, count) }?.iter();
        let transfers: Vec<_> = transfers.map(|it| it.resolve()).collect::<Result<_>>()?;
        // SAFETY: as above.
        unsafe { give(id, remote.batch(transfers)?) }
    })
}

/// Passes up to `limit` completions to `callback`, which may start more transfers on this remote,
/// and returns how many. Never waits.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn verbus_remote_poll(
    remote: *mut verbus_remote,
    limit: usize,
    callback: verbus_on_completion,
    context: *mut c_void,
) -> c_int {
    crate::status::guarded(|| {
        let remote = verbus::Remote::clone(Lease::of(remote)?.typed::<verbus_remote>()?);
        let callback = required("callback", callback)?;
        let count = remote.poll(countable(limit), |id, outcome| {
            let status =
                outcome.map_or_else(|it| Failure::from(it).0, |()| verbus_status::VerbusOk);
            let id = id.into();
            // SAFETY: the crate's contract.
            unsafe { callback(context, &verbus_completion { status, id }) };
        });
        Ok(count as c_int)
    })
}

/// Waits for one completion, which no poll then reports, and returns its status. After
/// VERBUS_TIMED_OUT the transfer is still in flight.
#[unsafe(no_mangle)]
pub extern "C" fn verbus_remote_wait_for(
    remote: *mut verbus_remote,
    id: u64,
    timeout_ns: i64,
) -> c_int {
    with(remote, |remote| {
        remote.wait_for(id.into(), duration(timeout_ns))?;
        Ok(0)
    })
}
