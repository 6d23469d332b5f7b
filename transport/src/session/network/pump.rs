//! Moving a log's records onto a link.

use verbus_mempool::user::{Kept, Span};
use verbus_proto::stream::cursor::Cursor;
use verbus_proto::stream::log::{Large, Log};
use verbus_proto::wire::bulk::{HEAD_MAX, OFFER_LEN_MAX, Offer, USER_HEADER_MAX};
use verbus_proto::wire::record::Kind;
use verbus_proto::wire::topic::{STAMP_LEN, Topics};

use crate::link::{FRAME_LEN_MIN, Fabric, LinkId};
use crate::state::lane::head_len;
use crate::stats::{Counter, Row};

/// How many frames one link may send before the others get their turn.
const FRAMES_PER_PUMP: usize = 64;

/// What a log has of a large record beside its ring.
#[derive(Debug, Clone)]
pub struct Body {
    pub span: Kept,
    /// Whether it is in the application's memory, and not in the pool.
    pub is_borrowed: bool,
}

impl Body {
    pub fn of(span: Span) -> Self {
        let is_borrowed = !span.memory().is_pooled();
        let span = span.keep();
        Self { span, is_borrowed }
    }
}

impl AsRef<[u8]> for Body {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        self.span.bytes()
    }
}

/// Sends as much from a log as the link takes now, and returns the number of frames.
#[inline]
pub fn pump(
    fabric: &mut dyn Fabric,
    link: LinkId,
    cursor: &mut Cursor<Body>,
    (log, topics): (&Log<Body>, &Topics),
    row: &Row,
) -> usize {
    let mut frames = 0;
    while frames < FRAMES_PER_PUMP && !cursor.is_caught_up(log) {
        let want = cursor.waiting(log, topics);
        let is_sent = match cursor.large_ahead(log) {
            Some((head, large)) if fabric.can_offer(link, &large.body.span) => {
                offer(fabric, link, cursor, (head, large), topics)
            }
            _ => want > 0 && copy(fabric, link, want, |frame| cursor.pack(log, topics, frame)),
        };
        if !is_sent {
            break;
        }
        frames += 1;
    }
    if frames > 0 {
        fabric.flush(link);
        if !cursor.is_caught_up(log) {
            fabric.left_queued();
        }
        if cursor.large_copied > 0 {
            row.add(
                Counter::BytesCopied,
                std::mem::take(&mut cursor.large_copied),
            );
        }
    }
    frames
}

/// Commits a frame that `pack` fills, and returns whether there was one.
#[inline]
fn copy(
    fabric: &mut dyn Fabric,
    link: LinkId,
    want: usize,
    pack: impl FnOnce(&mut [u8]) -> usize,
) -> bool {
    let len = fabric.claim(link, want).map_or(0, pack);
    if len > 0 {
        fabric.commit(link, len);
    }
    len > 0
}

/// Offers a large record as it lies, or sends what must come before it. Returns whether either went.
#[inline(never)]
fn offer(
    fabric: &mut dyn Fabric,
    link: LinkId,
    cursor: &mut Cursor<Body>,
    (head, large): (&[u8], &Large<Body>),
    topics: &Topics,
) -> bool {
    if cursor.owes_preface(large) {
        let pack = |frame: &mut [u8]| cursor.pack_preface(large, topics, frame);
        return copy(fabric, link, FRAME_LEN_MIN, pack);
    }
    let Large { kind, tag, .. } = *large;
    let prefix = match kind {
        Kind::MESSAGE => STAMP_LEN * usize::from(topics.all()[tag as usize].stamp.is_some()),
        _ => head_len(kind),
    };
    // A receiver can keep a header apart only if the offer has it, and a loan's is in its body.
    let body = &large.body.span;
    let moved = match large.body.is_borrowed {
        true => 0,
        false => (prefix + USER_HEADER_MAX).saturating_sub(head.len()),
    };
    let mut longer = [0; HEAD_MAX];
    longer[..head.len()].copy_from_slice(head);
    body.read(0, &mut longer[head.len()..][..moved]);
    let (head, body) = (&longer[..head.len() + moved], body.slice(moved..body.len()));
    let offer = Offer {
        kind,
        tag,
        prefix,
        head,
        len: body.len(),
    };
    let is_offered = fabric.offer(link, offer.write(&mut [0; OFFER_LEN_MAX]), &body);
    if is_offered {
        cursor.pass_large(large);
    }
    is_offered
}
