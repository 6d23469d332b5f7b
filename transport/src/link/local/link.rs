//! One link's rings: frames as records, and an offer's body in pieces behind its record.

use std::sync::atomic::{Ordering::SeqCst, fence};

use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags};
use verbus_mempool::ring::{Memory, Read, Reader, Writer};
use verbus_mempool::user::Span;
use verbus_proto::memory::OutOfMemory;
use verbus_proto::wire::bulk::Offer;
use verbus_proto::wire::record::{self, Header, Kind, Malformed, Record};

use crate::error::{Error, ErrorKind, Result, protocol};
use crate::link::buffers::{BUFFER_LEN_MAX, Buffers};
use crate::link::{Frame, LinkEvent, LinkId};
use crate::runtime::discovery::LocalSocket;
use crate::stats::{Counter, Row};

/// Each ring has one reader.
pub(super) const SLOT: usize = 0;

/// The kinds of a ring's records. A frame that may be joined to others has its length for a tag.
const FRAME: Kind = Kind::MESSAGE;
const LONE_FRAME: Kind = Kind::ACCESS;
const OFFER: Kind = Kind::BULK;
const PIECE: Kind = Kind::PART;

/// A link stops reading while the application has this many of its frames.
const FRAMES_LENT_MAX: u32 = 4;

/// How many pieces of a body are moved before the other links get their turn.
const PIECES_PER_TURN: usize = 16;

const MISFIT: Malformed = Malformed("a record that does not belong in a link's ring");

/// The body that comes next.
struct IncomingBody {
    len: usize,
    received: usize,
    /// The answer to its offer, once there is one.
    into: Option<Option<Span>>,
}

pub(super) struct LocalLink {
    pub socket: LocalSocket,
    writer: Writer,
    /// An offer's body, and how much of it is in the ring.
    outgoing: Option<(Span, usize)>,
    reader: Reader,
    theirs: Memory,
    incoming: Option<IncomingBody>,
    pub frames_lent: u32,
    /// Where the reader was when the peer hung up.
    hung_up_at: Option<u64>,
    is_down: bool,
    /// Whether it is in each of the fabric's lists.
    pub is_polled: bool,
    pub is_blocked: bool,
    /// Whether only its socket tells of input.
    pub is_parked: bool,
    row: Row,
}

impl LocalLink {
    pub fn new(
        socket: LocalSocket,
        writer: Writer,
        (reader, theirs): (Reader, Memory),
        row: Row,
    ) -> Self {
        Self {
            socket,
            writer,
            outgoing: None,
            reader,
            theirs,
            incoming: None,
            frames_lent: 0,
            hung_up_at: None,
            is_down: false,
            is_polled: false,
            is_blocked: false,
            is_parked: false,
            row,
        }
    }

    /// The longest frame, and the length of a piece.
    #[inline]
    pub fn frame_len_max(&self) -> usize {
        (self.writer.memory().geometry().ring / 8).min(BUFFER_LEN_MAX)
    }

    /// Whether a frame of `len` bytes can be written now.
    #[inline]
    pub fn has_room(&mut self, len: usize) -> bool {
        self.can_send() && self.outgoing.is_none() && self.writer.claim(len).is_some()
    }

    #[inline]
    pub fn can_send(&self) -> bool {
        !self.is_down && self.hung_up_at.is_none()
    }

    /// Writes a frame, for which there is room.
    #[inline]
    pub fn write_frame(&mut self, frame: &[u8]) {
        let first = frame
            .first_chunk()
            .map(|it| Header(u64::from_le_bytes(*it)).kind());
        self.write(
            if first == Some(Kind::ACCESS) {
                LONE_FRAME
            } else {
                FRAME
            },
            frame,
        );
    }

    /// The same for an offer.
    pub fn write_offer(&mut self, record: &[u8], body: &Span) {
        self.write(OFFER, record);
        self.outgoing = Some((body.clone(), 0));
    }

    #[inline]
    fn write(&mut self, kind: Kind, frame: &[u8]) {
        let fill = |body: &mut [u8]| body.copy_from_slice(frame);
        if !self
            .writer
            .write(kind, frame.len() as u32, frame.len(), fill)
        {
            // Only a peer that moves its cursor back takes room away.
            self.hang_up();
        }
        self.row.add(Counter::FramesSent, 1);
    }

    pub fn has_body_to_send(&self) -> bool {
        self.outgoing.is_some()
    }

    /// Writes what fits of the outgoing body, and returns how many pieces.
    pub fn send_body(&mut self) -> usize {
        let (len_max, mut pieces) = (self.frame_len_max(), 0);
        while let Some((body, sent)) = self.outgoing.as_mut().filter(|_| pieces < PIECES_PER_TURN) {
            let len = len_max.min(body.len() - *sent);
            if !self.writer.write(PIECE, 0, len, |to| body.read(*sent, to)) {
                break;
            }
            (*sent, pieces) = (*sent + len, pieces + 1);
            self.outgoing.take_if(|(body, sent)| *sent == body.len());
            self.wake_reader();
        }
        pieces
    }

    /// Wakes the peer, if it has asked to hear of what was just written.
    #[inline]
    pub fn wake_reader(&self) {
        // Pairs with the fence in `Memory::request_wake`, so that the peer needs no second look.
        fence(SeqCst);
        let memory = self.writer.memory();
        if memory.has_sleepers() && memory.take_sleepers().count() > 0 {
            self.wake_peer();
        }
    }

    #[cold]
    fn wake_peer(&self) {
        // It fails only if wake-ups are waiting already, or the peer has gone.
        let _ = rustix::net::send(&self.socket, &[0], SendFlags::NOSIGNAL);
    }

    /// Asks the peer to wake us when it writes.
    pub fn await_input(&self) {
        self.theirs.request_wake(SLOT, true);
    }

    /// Asks it to wake us when it makes room. Returns whether the request is new.
    pub fn await_room(&self) -> bool {
        self.writer.request_wake(true)
    }

    /// Takes a wake-up from the socket, and returns false if the peer has hung up.
    pub fn read_socket(&mut self) -> bool {
        let read = rustix::net::recv(&self.socket, &mut [0; 8], RecvFlags::empty());
        let is_there = matches!(read, Ok((_, 1..)) | Err(Errno::AGAIN | Errno::INTR));
        if !is_there {
            self.hung_up_at.get_or_insert(self.reader.position());
        }
        is_there
    }

    /// Ends the link at both ends. Each then hears of it as of the other's hang-up.
    pub fn hang_up(&mut self) {
        let _ = rustix::net::shutdown(&self.socket, rustix::net::Shutdown::Both);
        self.hung_up_at.get_or_insert(self.reader.position());
    }

    /// Lets go of the spans, and moves nothing more.
    pub fn bring_down(&mut self) {
        (self.is_down, self.incoming, self.outgoing) = (true, None, None);
    }

    pub fn take_offer(&mut self, into: Option<Span>) {
        if let Some(body) = self.incoming.as_mut().filter(|it| it.into.is_none()) {
            body.into = Some(into);
        }
    }

    /// Whether the application lets it read. What a peer leaves behind is read regardless, so that
    /// a reader who is behind still dials its successor in time.
    #[inline]
    pub fn may_receive(&self) -> bool {
        !self.is_down
            && match &self.incoming {
                Some(body) => body.into.is_some(),
                None => self.frames_lent < FRAMES_LENT_MAX || self.hung_up_at.is_some(),
            }
    }

    #[inline]
    pub fn has_input(&self) -> bool {
        self.reader.is_ready() || self.hung_up_at.is_some()
    }

    /// Takes some of its input, and returns the event that this completes. An error ends the link.
    #[inline]
    pub fn receive(&mut self, id: LinkId, buffers: &mut Buffers) -> Result<Option<LinkEvent>> {
        let ring = self.theirs.geometry().ring as u64;
        let is_spent = |at| !self.reader.is_ready() || self.reader.position() > at + ring;
        if self.hung_up_at.is_some_and(is_spent) {
            let message = "its process closed the connection or died";
            return Err(Error::new(ErrorKind::PeerLost, message));
        }
        let event = match self.reader.next_topic() {
            _ if self.incoming.is_some() => self.receive_body()?.then_some(LinkEvent::Landed(id)),
            Some(_) => Some(LinkEvent::Frame(id, self.join_frames(buffers)?)),
            None => Some(self.receive_lone_frame(id, buffers)?),
        };
        if matches!(event, Some(LinkEvent::Frame(..) | LinkEvent::Offer(..))) {
            self.frames_lent += 1;
            self.row.add(Counter::FramesReceived, 1);
        }
        self.give_room();
        Ok(event)
    }

    /// A writer that lacks room is far more than this step ahead, so it needs no finer news.
    #[inline]
    fn give_room(&mut self) {
        if self.reader.must_publish() && self.reader.publish(0) {
            self.wake_peer();
        }
    }

    /// Copies out the frames that are next, as many as fit in one buffer.
    #[inline]
    fn join_frames(&mut self, buffers: &mut Buffers) -> Result<Frame> {
        let mut buffer = (buffers.take(BUFFER_LEN_MAX)).ok_or(OutOfMemory(BUFFER_LEN_MAX))?;
        let mut end = 0;
        while let Some(len) = self.reader.next_topic().map(|len| len as usize)
            && (end == 0 || len <= BUFFER_LEN_MAX - end)
        {
            match next_record(&mut self.reader) {
                Ok(frame) if frame.body.len() == len && len > 0 && len.is_multiple_of(8) => {
                    buffer[end..end + len].copy_from_slice(frame.body);
                    end += len;
                }
                other => {
                    buffers.give(buffer);
                    return Err(other.err().unwrap_or_else(|| protocol(MISFIT)));
                }
            }
        }
        let range = 0..end as u32;
        Ok(Frame { buffer, range })
    }

    fn receive_lone_frame(&mut self, id: LinkId, buffers: &mut Buffers) -> Result<LinkEvent> {
        let Record { kind, body, .. } = next_record(&mut self.reader)?;
        if !matches!(kind, LONE_FRAME | OFFER) || body.is_empty() || !body.len().is_multiple_of(8) {
            return Err(protocol(MISFIT));
        }
        let frame = buffers.store(body).ok_or(OutOfMemory(body.len()))?;
        if kind == LONE_FRAME {
            return Ok(LinkEvent::Frame(id, frame));
        }
        // From the copy, which the peer cannot change.
        match record::read(&mut frame.bytes())
            .and_then(Offer::parse)
            .map(|it| it.len)
        {
            Ok(len) => {
                let (received, into) = (0, None);
                self.incoming = Some(IncomingBody {
                    len,
                    received,
                    into,
                });
                Ok(LinkEvent::Offer(id, frame))
            }
            Err(cause) => {
                buffers.give(frame.buffer);
                Err(protocol(cause))
            }
        }
    }

    /// Moves the answered body along, and returns whether it has landed.
    fn receive_body(&mut self) -> Result<bool> {
        for _ in 0..PIECES_PER_TURN {
            let Some(body) = self.incoming.as_mut().filter(|_| self.reader.is_ready()) else {
                break;
            };
            let piece = next_record(&mut self.reader)?;
            if piece.kind != PIECE || piece.body.len() > body.len - body.received {
                return Err(protocol(MISFIT));
            } else if let Some(Some(into)) = &body.into {
                into.write(body.received, piece.body);
            }
            body.received += piece.body.len();
            self.incoming.take_if(|body| body.received == body.len);
            self.give_room();
        }
        Ok(self.incoming.is_none())
    }
}

/// The record that the reader has been seen to have.
#[inline]
fn next_record(reader: &mut Reader) -> Result<Record<'_>> {
    match reader.read().map_err(protocol)? {
        Read::Record(record) => Ok(record),
        _ => Err(protocol(MISFIT)),
    }
}
