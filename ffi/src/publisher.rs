//! Publishers, with their loans and batches.

use std::ffi::{c_char, c_int, c_void};
use std::time::Instant;

use verbus::{Batch, Loan, SendError};

use crate::arguments::{create, duration, loan_place, required, slice, text};
use crate::handles::with;
use crate::node::{endpoint, verbus_node};
use crate::region::verbus_span;
use crate::status::{Failure, Result};
use crate::subscriber::verbus_position;

/// Sends the messages of one topic. All the publishers of a node share one stream.
pub struct verbus_publisher;

pub(crate) struct Publisher {
    /// It borrows `publisher`, which is left alone meanwhile, and dropped later.
    loan: Option<Loan<'static>>,
    batch: Option<Batch>,
    publisher: verbus::Publisher,
}

impl Publisher {
    /// The publisher, unless it has a loan open.
    #[inline(always)]
    pub fn idle(&self) -> Result<&verbus::Publisher> {
        match self.loan {
            None => Ok(&self.publisher),
            Some(_) => Err(SendError::LoanOpen.into()),
        }
    }

    #[inline(always)]
    fn idle_mut(&mut self) -> Result<&mut verbus::Publisher> {
        self.idle()?;
        Ok(&mut self.publisher)
    }

    fn take_loan(&mut self) -> Result<Loan<'static>> {
        (self.loan.take()).ok_or_else(|| Failure::misuse("the publisher has no loan open"))
    }
}

/// Makes a publisher of `topic`: words with dots between them. The first one starts listening.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn verbus_publisher_new(
    node: *mut verbus_node,
    topic: *const c_char,
    publisher: *mut *mut verbus_publisher,
) -> c_int {
    let wrap = |publisher| Publisher {
        loan: None,
        batch: None,
        publisher,
    };
    // SAFETY: the crate's contract.
    unsafe {
        create(publisher, || {
            let topic = text("topic", topic)?;
            endpoint(node, |node| node.publisher(topic).map(wrap))
        })
    }
}

/// Sends a copy of `data`. With no room after `timeout_ns`, which may be 0, it is back-pressured.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn verbus_publisher_send(
    publisher: *mut verbus_publisher,
    data: *const c_void,
    len: usize,
    timeout_ns: i64,
) -> c_int {
    with(publisher, |publisher| {
        // SAFETY: the crate's contract.
        let (bytes, publisher) = (unsafe { slice(data.cast(), len) }?, publisher.idle_mut()?);
        match publisher.send(bytes) {
            Err(SendError::BackPressured) if timeout_ns != 0 => {
                publisher.send_timeout(bytes, duration(timeout_ns))?;
            }
            outcome => outcome?,
        }
        Ok(0)
    })
}

/// Sends one message: a copy of a header of up to 256 bytes, and then the bytes of `span`, which
/// stays in use until they have been delivered. It waits for room as verbus_publisher_send() does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn verbus_publisher_send_from(
    publisher: *mut verbus_publisher,
    header: *const c_void,
    header_len: usize,
    span: verbus_span,
    timeout_ns: i64,
) -> c_int {
    with(publisher, |publisher| {
        // SAFETY: the crate's contract.
        let header = unsafe { slice(header.cast(), header_len) }?;
        let (publisher, span, mut start) = (publisher.idle_mut()?, span.to_read()?, None);
        loop {
            let outcome = publisher.send_from(header, &span);
            if outcome == Err(SendError::BackPressured) {
                let waited = start.get_or_insert_with(Instant::now).elapsed();
                if let Some(left) = duration(timeout_ns).checked_sub(waited) {
                    publisher.wait(left);
                    continue;
                }
            }
            return Ok(outcome.map(|()| 0)?);
        }
    })
}

/// Lends the space for a message of `len` bytes, aligned to 8. It holds stale bytes, so write all
/// of it. Until the loan is sent or dropped, the node's other sends give VERBUS_IN_USE. Never
/// waits.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn verbus_publisher_loan(
    publisher: *mut verbus_publisher,
    len: usize,
    data: *mut *mut c_void,
) -> c_int {
    with(publisher, |publisher| {
        // SAFETY: the crate's contract.
        let place = unsafe { loan_place(data) }?;
        let loan = publisher.idle_mut()?.loan(len)?;
        // SAFETY: the publisher is boxed, so it does not move. See the field for the rest.
        let loan = unsafe { std::mem::transmute::<Loan<'_>, Loan<'static>>(loan) };
        *place = publisher.loan.insert(loan).as_mut_ptr().cast();
        Ok(0)
    })
}

/// Sends the open loan. Its space must not be touched again.
#[unsafe(no_mangle)]
pub extern "C" fn verbus_publisher_send_loan(publisher: *mut verbus_publisher) -> c_int {
    with(publisher, |publisher| {
        publisher.take_loan()?.send();
        Ok(0)
    })
}

/// Gives the open loan back, and sends nothing.
#[unsafe(no_mangle)]
pub extern "C" fn verbus_publisher_drop_loan(publisher: *mut verbus_publisher) -> c_int {
    with(publisher, |publisher| publisher.take_loan().map(|_| 0))
}

/// Packs what all the node's publishers send, until verbus_publisher_end_batch().
#[unsafe(no_mangle)]
pub extern "C" fn verbus_publisher_begin_batch(publisher: *mut verbus_publisher) -> c_int {
    with(publisher, |publisher| {
        if publisher.batch.is_some() {
            return Err(Failure::misuse(
                "the publisher has a batch open; end that first",
            ));
        }
        publisher.batch = Some(publisher.idle()?.batch());
        Ok(0)
    })
}

/// Sends the batch.
#[unsafe(no_mangle)]
pub extern "C" fn verbus_publisher_end_batch(publisher: *mut verbus_publisher) -> c_int {
    with(publisher, |publisher| {
        let batch = publisher.batch.take().map(|_| 0);
        batch.ok_or_else(|| Failure::misuse("the publisher has no batch open"))
    })
}

/// Tells subscribers that `count` messages were lost before they reached this publisher.
#[unsafe(no_mangle)]
pub extern "C" fn verbus_publisher_send_gap(publisher: *mut verbus_publisher, count: u64) -> c_int {
    with(publisher, |publisher| {
        Ok(publisher.idle()?.send_gap(count).map(|()| 0)?)
    })
}

/// Stores the position of the next message that any of the node's publishers sends.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn verbus_publisher_next_position(
    publisher: *mut verbus_publisher,
    position: *mut verbus_position,
) -> c_int {
    with(publisher, |publisher| {
        let place = required("place for the position", std::ptr::NonNull::new(position))?;
        let next = publisher.idle()?.next_position();
        let (stream, sequence) = (next.stream.get(), next.sequence);
        // SAFETY: the crate's contract.
        unsafe { place.write(verbus_position { stream, sequence }) };
        Ok(0)
    })
}

/// Waits until the next message will reach `count` subscribers, and returns how many there are.
#[unsafe(no_mangle)]
pub extern "C" fn verbus_publisher_wait_for_subscribers(
    publisher: *mut verbus_publisher,
    count: usize,
    timeout_ns: i64,
) -> c_int {
    with(publisher, |publisher| {
        let publisher = publisher.idle()?;
        publisher.wait_for_subscribers(count, duration(timeout_ns))?;
        Ok(publisher.subscribers() as c_int)
    })
}
