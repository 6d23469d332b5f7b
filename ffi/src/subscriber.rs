//! Subscribers, and their items.

use std::ffi::{CString, c_char, c_int, c_void};

use verbus::{Item, Message};

use crate::arguments::{countable, create, required, text, texts};
use crate::handles::with;
use crate::node::{endpoint, verbus_node};
use crate::region::placed;

/// Receives the messages that match its patterns, from every publisher at its address.
pub struct verbus_subscriber;

pub(crate) struct Subscriber {
    pub subscriber: verbus::Subscriber,
    /// Shows each message that has no stamp, so that the fields which never change are written once.
    unstamped: verbus_item,
    /// The last that C was given.
    pub checkpoint: CString,
}

impl Subscriber {
    pub fn new(subscriber: verbus::Subscriber) -> Self {
        Self {
            subscriber,
            unstamped: verbus_item::empty(verbus_item_kind::VerbusItemMessage, 0),
            checkpoint: CString::default(),
        }
    }
}

/// What an item is.
#[repr(C)]
pub enum verbus_item_kind {
    /// A message.
    VerbusItemMessage = 1,
    /// `lost` messages, from `sequence` on, will never arrive. It counts those of every topic.
    VerbusItemGap = 2,
    /// The publisher ended the stream, and everything before that has been seen.
    VerbusItemEnd = 3,
    /// The publisher was lost, or stopped without closing.
    VerbusItemInterrupted = 4,
    /// Every verbus_subscriber_add() and verbus_subscriber_remove() so far holds from `sequence` on.
    /// Only a subscriber that calls those gets it.
    VerbusItemChanged = 5,
    /// History is over, and what follows is live. It is of no stream. Only a subscriber with
    /// archives gets it.
    VerbusItemCaughtUp = 6,
}

/// A message, or news of its stream. Fields that do not apply are empty or 0.
#[repr(C)]
pub struct verbus_item {
    pub kind: verbus_item_kind,
    /// Aligned to 8 bytes.
    pub data: *const c_void,
    pub len: usize,
    /// It does not end with a NUL.
    pub topic: *const c_char,
    pub topic_len: usize,
    /// Identifies one run of one publisher.
    pub stream: u64,
    /// Counts from 0 across the stream's topics.
    pub sequence: u64,
    pub lost: u64,
    /// When a message was sent, in nanoseconds since 1970, if its publisher has `?stamp=on`.
    pub sent_at_ns: u64,
    /// The rest of a message that went in a span of verbus_receive_into(), or null.
    pub placed: *mut c_void,
    pub placed_len: usize,
}

/// Identifies one message, even after a bridge has forwarded it. As text it is "%016" PRIx64 ":%"
/// PRIu64.
#[repr(C)]
#[derive(Default)]
pub struct verbus_position {
    pub stream: u64,
    pub sequence: u64,
}

/// The position of a message, of a change, or of the first message that a gap lacks. For null it is
/// zeros.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn verbus_item_position(item: *const verbus_item) -> verbus_position {
    if item.is_null() {
        return verbus_position::default();
    }
    // SAFETY: the crate's contract. No reference is made, since an older program's copy is shorter.
    let (stream, sequence) = unsafe { ((*item).stream, (*item).sequence) };
    verbus_position { stream, sequence }
}

impl verbus_item {
    fn empty(kind: verbus_item_kind, stream: u64) -> Self {
        Self {
            kind,
            data: c"".as_ptr().cast(),
            len: 0,
            topic: c"".as_ptr(),
            topic_len: 0,
            stream,
            sequence: 0,
            lost: 0,
            sent_at_ns: 0,
            placed: std::ptr::null_mut(),
            placed_len: 0,
        }
    }

    #[inline(always)]
    fn fill(&mut self, message: Message<'_>) -> &mut Self {
        (self.data, self.len) = (message.bytes().as_ptr().cast(), message.bytes().len());
        (self.topic, self.topic_len) = (message.topic().as_ptr().cast(), message.topic().len());
        (self.stream, self.sequence) = (message.stream().get(), message.sequence());
        self
    }

    #[inline(always)]
    fn of(item: Item<'_>) -> Option<Self> {
        use verbus_item_kind::*;
        Some(match item {
            Item::Message(message) => {
                let mut item = Self::empty(VerbusItemMessage, 0);
                item.fill(message).sent_at_ns = message.sent_at_ns().unwrap_or(0);
                (item.placed, item.placed_len) = placed(message.placed());
                item
            }
            Item::Gap(gap) => Self {
                sequence: gap.first,
                lost: gap.count,
                ..Self::empty(VerbusItemGap, gap.stream.get())
            },
            Item::End(stream) => Self::empty(VerbusItemEnd, stream.get()),
            Item::Interrupted(stream) => Self::empty(VerbusItemInterrupted, stream.get()),
            Item::Changed(from) => Self {
                sequence: from.sequence,
                ..Self::empty(VerbusItemChanged, from.stream.get())
            },
            Item::CaughtUp => Self::empty(VerbusItemCaughtUp, 0),
            _ => return None,
        })
    }
}

pub type verbus_on_item =
    Option<unsafe extern "C" fn(context: *mut c_void, item: *const verbus_item)>;

pub type verbus_while_item =
    Option<unsafe extern "C" fn(context: *mut c_void, item: *const verbus_item) -> c_int>;

/// Makes a subscriber to the topics that match any of `count` patterns, in which `*` is one word
/// and a final `>` is one or more. It connects in the background, and reconnects when needed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn verbus_subscriber_new(
    node: *mut verbus_node,
    patterns: *const *const c_char,
    count: usize,
    subscriber: *mut *mut verbus_subscriber,
) -> c_int {
    // SAFETY: the crate's contract.
    unsafe {
        create(subscriber, || {
            let patterns = texts("pattern", patterns, count)?;
            endpoint(node, |node| {
                node.subscriber_of(patterns).map(Subscriber::new)
            })
        })
    }
}

#[inline(always)]
fn poll<F: Copy>(
    subscriber: *mut verbus_subscriber,
    limit: usize,
    callback: Option<F>,
    call: impl Fn(F, &verbus_item) -> bool,
) -> c_int {
    with(subscriber, |own| {
        let callback = required("callback", callback)?;
        let unstamped = &mut own.unstamped;
        let show = move |item: Item<'_>| match item {
            Item::Message(message)
                if message.sent_at_ns().is_none() && message.placed().is_none() =>
            {
                call(callback, unstamped.fill(message))
            }
            _ => verbus_item::of(item).is_none_or(|item| call(callback, &item)),
        };
        let count = own.subscriber.poll_while(countable(limit), show);
        Ok(count as c_int)
    })
}

/// Hands up to `limit` items to `callback`, and returns how many. Never waits.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn verbus_subscriber_poll(
    subscriber: *mut verbus_subscriber,
    limit: usize,
    callback: verbus_on_item,
    context: *mut c_void,
) -> c_int {
    poll(subscriber, limit, callback, move |callback, item| {
        // SAFETY: the crate's contract.
        unsafe { callback(context, item) };
        true
    })
}

/// The same, but it ends once `callback` returns 0. What follows that item stays queued.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn verbus_subscriber_poll_while(
    subscriber: *mut verbus_subscriber,
    limit: usize,
    callback: verbus_while_item,
    context: *mut c_void,
) -> c_int {
    poll(subscriber, limit, callback, move |callback, item| {
        // SAFETY: the crate's contract.
        unsafe { callback(context, item) != 0 }
    })
}

/// Adds a pattern, without waiting. The others lose and repeat nothing. Each stream then brings a
/// VERBUS_ITEM_CHANGED, from whose position on every message that fits is delivered.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn verbus_subscriber_add(
    subscriber: *mut verbus_subscriber,
    pattern: *const c_char,
) -> c_int {
    with(subscriber, |own| {
        // SAFETY: the crate's contract.
        let pattern = unsafe { text("pattern", pattern) }?;
        Ok(own.subscriber.add(pattern).map(|()| 0)?)
    })
}

/// Removes a pattern, written as it was added. No later poll brings a message that fits only that
/// one. VERBUS_ITEM_CHANGED follows.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn verbus_subscriber_remove(
    subscriber: *mut verbus_subscriber,
    pattern: *const c_char,
) -> c_int {
    with(subscriber, |own| {
        // SAFETY: the crate's contract.
        let pattern = unsafe { text("pattern", pattern) }?;
        Ok(own.subscriber.remove(pattern).map(|()| 0)?)
    })
}

/// Returns 1 if every publisher is done: some stream has ended or been interrupted, none is open,
/// and nothing waits to be read. Ask after each poll, even one that handed over nothing.
#[unsafe(no_mangle)]
pub extern "C" fn verbus_subscriber_is_done(subscriber: *mut verbus_subscriber) -> c_int {
    with(subscriber, |own| Ok(own.subscriber.is_done().into()))
}

/// Returns 1 if no stream is interrupted and no mirrors conflict: each stream has ended, or is
/// still going.
#[unsafe(no_mangle)]
pub extern "C" fn verbus_subscriber_is_complete(subscriber: *mut verbus_subscriber) -> c_int {
    with(subscriber, |own| Ok(own.subscriber.is_complete().into()))
}
