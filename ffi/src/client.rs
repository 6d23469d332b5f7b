//! Clients, and the outcomes of their requests.

use std::ffi::{c_char, c_int, c_void};
use std::time::{Duration, Instant};

use verbus::{CallError, Placed, RequestLoan, SendError};

use crate::arguments::{countable, create, duration, give, loan_place, required, slice, text};
use crate::handles::with;
use crate::node::{endpoint, verbus_node};
use crate::region::{placed, verbus_span};
use crate::status::{Failure, Result, verbus_status};

/// Effectively no timeout, but small enough not to overflow a clock.
const TIMEOUT_MAX: Duration = Duration::from_secs(100 * 365 * 86_400);

/// Sends requests to one service. Each gets exactly one outcome, and none is ever sent twice.
pub struct verbus_client;

pub(crate) struct Client {
    /// It borrows `client`, which is left alone meanwhile, and dropped later.
    loan: Option<RequestLoan<'static>>,
    client: verbus::Client,
}

impl Client {
    /// The client, unless it has a loan open.
    #[inline(always)]
    pub fn idle(&self) -> Result<&verbus::Client> {
        match self.loan {
            None => Ok(&self.client),
            Some(_) => Err(SendError::LoanOpen.into()),
        }
    }

    #[inline(always)]
    pub fn idle_mut(&mut self) -> Result<&mut verbus::Client> {
        self.idle()?;
        Ok(&mut self.client)
    }

    fn take_loan(&mut self) -> Result<RequestLoan<'static>> {
        (self.loan.take()).ok_or_else(|| Failure::misuse("the client has no loan open"))
    }
}

#[inline(always)]
fn with_idle(
    client: *mut verbus_client,
    body: impl FnOnce(&mut verbus::Client) -> Result,
) -> c_int {
    with(client, |own| body(own.idle_mut()?))
}

#[inline(always)]
fn deadline(timeout_ns: i64) -> Instant {
    Instant::now() + duration(timeout_ns).min(TIMEOUT_MAX)
}

/// The outcome of a request.
#[repr(C)]
pub struct verbus_outcome {
    /// VERBUS_OK, VERBUS_NEVER_SENT, VERBUS_OUTCOME_UNKNOWN or VERBUS_FAILED.
    pub status: verbus_status,
    /// What verbus_client_request() gave, or 0 for a call.
    pub id: u64,
    /// The reply, aligned to 8 bytes. On failure, the error message, with no NUL.
    pub data: *const c_void,
    pub len: usize,
    /// The rest of a reply that went in a span of verbus_receive_into(), or null.
    pub placed: *mut c_void,
    pub placed_len: usize,
}

pub type verbus_on_outcome =
    Option<unsafe extern "C" fn(context: *mut c_void, outcome: *const verbus_outcome)>;

pub type verbus_while_outcome =
    Option<unsafe extern "C" fn(context: *mut c_void, outcome: *const verbus_outcome) -> c_int>;

fn report<R>(
    id: u64,
    outcome: std::result::Result<(&[u8], Option<Placed>), CallError>,
    to: impl FnOnce(&verbus_outcome) -> R,
) -> R {
    let (placed, placed_len) = placed(outcome.as_ref().ok().and_then(|reply| reply.1));
    let message;
    let (status, bytes) = match outcome {
        Ok((bytes, _)) => (verbus_status::VerbusOk, bytes),
        Err(cause) => {
            message = cause.to_string();
            (Failure::from(cause).0, message.as_bytes())
        }
    };
    let (data, len) = (bytes.as_ptr().cast(), bytes.len());
    to(&verbus_outcome {
        status,
        id,
        data,
        len,
        placed,
        placed_len,
    })
}

/// Makes a client of `service`. It connects in the background, and reconnects when needed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn verbus_client_new(
    node: *mut verbus_node,
    service: *const c_char,
    client: *mut *mut verbus_client,
) -> c_int {
    // SAFETY: the crate's contract.
    unsafe {
        create(client, || {
            let service = text("service", service)?;
            let wrap = |client| Client { loan: None, client };
            endpoint(node, |node| node.client(service).map(wrap))
        })
    }
}

/// Waits until every lane of the server is connected, and returns how many there are. On an
/// address list, one such server is enough.
#[unsafe(no_mangle)]
pub extern "C" fn verbus_client_wait_for_server(
    client: *mut verbus_client,
    timeout_ns: i64,
) -> c_int {
    with_idle(client, |client| {
        Ok(client.wait_for_server(duration(timeout_ns))? as c_int)
    })
}

/// Sends the following requests to lane `*key % lanes`, or with null to each lane in turn.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn verbus_client_set_key(
    client: *mut verbus_client,
    key: *const u64,
) -> c_int {
    with_idle(client, |client| {
        // SAFETY: the crate's contract.
        client.set_key(unsafe { key.as_ref() }.copied());
        Ok(0)
    })
}

/// Sends a request, whose outcome comes from verbus_client_poll() within about `timeout_ns`. Never
/// waits. `id` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn verbus_client_request(
    client: *mut verbus_client,
    data: *const c_void,
    len: usize,
    timeout_ns: i64,
    id: *mut u64,
) -> c_int {
    with_idle(client, |client| {
        // SAFETY: the crate's contract.
        unsafe {
            give(
                id,
                client.request(slice(data.cast(), len)?, deadline(timeout_ns))?,
            )
        }
    })
}

/// The same with a header and then a span, as verbus_publisher_send_from() sends them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn verbus_client_request_from(
    client: *mut verbus_client,
    header: *const c_void,
    header_len: usize,
    span: verbus_span,
    timeout_ns: i64,
    id: *mut u64,
) -> c_int {
    // SAFETY: the crate's contract.
    with_idle(client, |client| unsafe {
        let (header, span) = (slice(header.cast(), header_len)?, span.to_read()?);
        give(
            id,
            client.request_from(header, &span, deadline(timeout_ns))?,
        )
    })
}

/// Lends the space for a request of `len` bytes, aligned to 8. It holds stale bytes, so write all of
/// it. Until the loan is sent or dropped, the client's other calls give VERBUS_IN_USE. Never waits.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn verbus_client_loan(
    client: *mut verbus_client,
    len: usize,
    timeout_ns: i64,
    data: *mut *mut c_void,
) -> c_int {
    with(client, |own| {
        // SAFETY: the crate's contract.
        let place = unsafe { loan_place(data) }?;
        let loan = own.idle_mut()?.loan(len, deadline(timeout_ns))?;
        // SAFETY: the client is boxed, so it does not move. See the field for the rest.
        let loan = unsafe { std::mem::transmute::<RequestLoan<'_>, RequestLoan<'static>>(loan) };
        *place = own.loan.insert(loan).as_mut_ptr().cast();
        Ok(0)
    })
}

/// Sends the open loan. Its space must not be touched again. `id` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn verbus_client_send_loan(
    client: *mut verbus_client,
    id: *mut u64,
) -> c_int {
    // SAFETY: the crate's contract.
    with(client, |own| unsafe { give(id, own.take_loan()?.send()) })
}

/// Gives the open loan back, and sends nothing.
#[unsafe(no_mangle)]
pub extern "C" fn verbus_client_drop_loan(client: *mut verbus_client) -> c_int {
    with(client, |own| own.take_loan().map(|_| 0))
}

#[inline(always)]
fn poll<F: Copy>(
    client: *mut verbus_client,
    limit: usize,
    callback: Option<F>,
    call: impl Fn(F, &verbus_outcome) -> bool,
) -> c_int {
    with_idle(client, |client| {
        let callback = required("callback", callback)?;
        let count = client.poll_while(countable(limit), move |id, outcome| {
            let outcome = outcome.map(|reply| (reply.bytes(), reply.placed()));
            report(id.into(), outcome, |end| call(callback, end))
        });
        Ok(count as c_int)
    })
}

/// Passes the outcomes of up to `limit` requests to `callback`, and returns how many. Never waits.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn verbus_client_poll(
    client: *mut verbus_client,
    limit: usize,
    callback: verbus_on_outcome,
    context: *mut c_void,
) -> c_int {
    poll(client, limit, callback, move |callback, outcome| {
        // SAFETY: the crate's contract.
        unsafe { callback(context, outcome) };
        true
    })
}

/// The same, but it ends once `callback` returns 0. The other outcomes stay queued.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn verbus_client_poll_while(
    client: *mut verbus_client,
    limit: usize,
    callback: verbus_while_outcome,
    context: *mut c_void,
) -> c_int {
    poll(client, limit, callback, move |callback, outcome| {
        // SAFETY: the crate's contract.
        unsafe { callback(context, outcome) != 0 }
    })
}

/// Sends a request and waits for its outcome. `callback` gets the reply, and a failure is the
/// result.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn verbus_client_call(
    client: *mut verbus_client,
    data: *const c_void,
    len: usize,
    timeout_ns: i64,
    callback: verbus_on_outcome,
    context: *mut c_void,
) -> c_int {
    with_idle(client, |client| {
        let callback = required("callback", callback)?;
        // SAFETY: the crate's contract.
        let reply = client.call(unsafe { slice(data.cast(), len) }?, duration(timeout_ns))?;
        // SAFETY: as above.
        report(0, Ok((reply.bytes(), reply.placed())), |end| unsafe {
            callback(context, end)
        });
        Ok(0)
    })
}

/// Cancels a request, and returns 1 if it had no outcome yet. The server may still act on it.
#[unsafe(no_mangle)]
pub extern "C" fn verbus_client_cancel(client: *mut verbus_client, id: u64) -> c_int {
    with_idle(client, |client| Ok(client.cancel(id.into()).into()))
}
