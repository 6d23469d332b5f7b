//! Servers, and their replies.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::{NonNull, null};
use std::time::Instant;

use crate::arguments::{countable, create, loan_place, required, slice, text};
use crate::handles::{self, Lease, Object, with};
use crate::node::{endpoint, verbus_node};
use crate::peer::verbus_peer;
use crate::region::{placed, verbus_span};
use crate::status::{Failure, Result, guarded, verbus_status};

/// Answers the requests for one service.
pub struct verbus_server;

/// Answers one request, at once or later. Answering frees it.
pub struct verbus_reply;

pub(crate) enum Reply {
    Open(verbus::Reply),
    /// Empty only while the loan is being made.
    Lent(Option<Box<verbus::ReplyLoan>>),
}

impl Reply {
    /// The reply, unless it has a loan open.
    #[inline(always)]
    pub fn open(&self) -> Result<&verbus::Reply> {
        let cause = "the reply has a loan open; call verbus_reply_send_loan(), or free it";
        match self {
            Self::Open(reply) => Ok(reply),
            Self::Lent(_) => Err(Failure::new(verbus_status::VerbusInUse, cause)),
        }
    }
}

/// A request.
#[repr(C)]
pub struct verbus_request {
    /// Aligned to 8 bytes.
    pub data: *const c_void,
    pub len: usize,
    /// You must send, fail or free it. A client with `?in_flight=` unanswered requests is not read
    /// from.
    pub reply: *mut verbus_reply,
    /// The rest of a request that went in a span of verbus_receive_into(), or null.
    pub placed: *mut c_void,
    pub placed_len: usize,
}

pub type verbus_on_request =
    Option<unsafe extern "C" fn(context: *mut c_void, request: *const verbus_request)>;

pub type verbus_while_request =
    Option<unsafe extern "C" fn(context: *mut c_void, request: *const verbus_request) -> c_int>;

/// Makes a server of `service`, which is named like a topic, and starts listening.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn verbus_server_new(
    node: *mut verbus_node,
    service: *const c_char,
    server: *mut *mut verbus_server,
) -> c_int {
    // SAFETY: the crate's contract.
    unsafe {
        create(server, || {
            let service = text("service", service)?;
            endpoint(node, |node| node.server(service))
        })
    }
}

#[inline(always)]
fn poll<F: Copy>(
    server: *mut verbus_server,
    limit: usize,
    callback: Option<F>,
    call: impl Fn(F, &verbus_request) -> bool,
) -> c_int {
    with(server, |server| {
        let callback = required("callback", callback)?;
        let count = server.poll_while(countable(limit), move |request, reply| {
            // With no handle to spare, the reply is dropped, which tells the client.
            let Ok(reply) = handles::insert(Reply::Open(reply)) else {
                return true;
            };
            let (data, len) = (request.bytes().as_ptr().cast(), request.bytes().len());
            let (placed, placed_len) = placed(request.placed());
            call(
                callback,
                &verbus_request {
                    data,
                    len,
                    reply,
                    placed,
                    placed_len,
                },
            )
        });
        Ok(count as c_int)
    })
}

/// Hands up to `limit` requests to `callback`, and returns how many. Never waits. A request whose
/// deadline has passed is not handed over, and counts as `expired`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn verbus_server_poll(
    server: *mut verbus_server,
    limit: usize,
    callback: verbus_on_request,
    context: *mut c_void,
) -> c_int {
    poll(server, limit, callback, move |callback, request| {
        // SAFETY: the crate's contract.
        unsafe { callback(context, request) };
        true
    })
}

/// The same, but it ends once `callback` returns 0. The other requests stay queued.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn verbus_server_poll_while(
    server: *mut verbus_server,
    limit: usize,
    callback: verbus_while_request,
    context: *mut c_void,
) -> c_int {
    poll(server, limit, callback, move |callback, request| {
        // SAFETY: the crate's contract.
        unsafe { callback(context, request) != 0 }
    })
}

/// The client that made the request, or null on failure. It lasts until this thread asks again.
#[unsafe(no_mangle)]
pub extern "C" fn verbus_reply_peer(reply: *mut verbus_reply) -> *const verbus_peer {
    let mut peer = null();
    with(reply, |reply| {
        peer = verbus_peer::latest(reply.open()?.peer());
        Ok(0)
    });
    peer
}

/// Gives the time to the request's deadline, or 0 once that has passed. Check it before you act on
/// a request that you have kept.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn verbus_reply_time_left(
    reply: *mut verbus_reply,
    left_ns: *mut i64,
) -> c_int {
    with(reply, |reply| {
        let out = required("place for the time", NonNull::new(left_ns))?;
        let left = reply
            .open()?
            .deadline()
            .saturating_duration_since(Instant::now());
        // SAFETY: the crate's contract.
        unsafe { out.write(left.as_nanos().try_into().unwrap_or(i64::MAX)) };
        Ok(0)
    })
}

fn take(reply: *mut verbus_reply) -> Result<verbus::Reply> {
    let mut lease = Lease::of(reply)?;
    lease.typed::<verbus_reply>()?.open()?;
    let Object::Reply(Reply::Open(reply)) = lease.remove() else {
        unreachable!("just checked")
    };
    Ok(reply)
}

/// Answers with a copy of `data`. Never waits. If it is too large, both ends get that error.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn verbus_reply_send(
    reply: *mut verbus_reply,
    data: *const c_void,
    len: usize,
) -> c_int {
    guarded(|| {
        // SAFETY: the crate's contract.
        let bytes = unsafe { slice(data.cast(), len) }?;
        Ok(take(reply)?.send(bytes).map(|()| 0)?)
    })
}

/// Answers with a header and then a span, as verbus_publisher_send_from() sends them. If the span is
/// refused, the request is still unanswered.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn verbus_reply_send_from(
    reply: *mut verbus_reply,
    header: *const c_void,
    header_len: usize,
    span: verbus_span,
) -> c_int {
    guarded(|| {
        // SAFETY: the crate's contract.
        let (header, span) = (
            unsafe { slice(header.cast(), header_len) }?,
            span.to_read()?,
        );
        Ok(take(reply)?.send_from(header, &span).map(|()| 0)?)
    })
}

/// Lends the space for an answer of `len` bytes, aligned to 8. It holds stale bytes, so write all of
/// it. If there is no such space, both ends get the error, and the reply is freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn verbus_reply_loan(
    reply: *mut verbus_reply,
    len: usize,
    data: *mut *mut c_void,
) -> c_int {
    guarded(|| {
        let mut lease = Lease::of(reply)?;
        let own = lease.typed::<verbus_reply>()?;
        // SAFETY: the crate's contract.
        let place = unsafe { loan_place(data) }?;
        own.open()?;
        let Reply::Open(reply) = std::mem::replace(own, Reply::Lent(None)) else {
            unreachable!("just checked")
        };
        match reply.loan(len).map(Box::new) {
            Ok(mut loan) => {
                *place = loan.as_mut_ptr().cast();
                *own = Reply::Lent(Some(loan));
                Ok(0)
            }
            Err(cause) => {
                lease.remove();
                Err(cause.into())
            }
        }
    })
}

/// Answers with the open loan. Its space must not be touched again.
#[unsafe(no_mangle)]
pub extern "C" fn verbus_reply_send_loan(reply: *mut verbus_reply) -> c_int {
    guarded(|| {
        let mut lease = Lease::of(reply)?;
        let Reply::Lent(loan) = lease.typed::<verbus_reply>()? else {
            return Err(Failure::misuse("the reply has no loan open"));
        };
        loan.take().expect("it has been made").send();
        lease.remove();
        Ok(0)
    })
}

/// Answers with VERBUS_FAILED and `reason`, which is cut to 1,024 bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn verbus_reply_fail(
    reply: *mut verbus_reply,
    reason: *const c_char,
) -> c_int {
    guarded(|| {
        // SAFETY: the crate's contract.
        let reason = (!reason.is_null()).then(|| unsafe { CStr::from_ptr(reason) });
        let reason = required("reason", reason)?.to_string_lossy();
        take(reply)?.fail(&reason);
        Ok(0)
    })
}
