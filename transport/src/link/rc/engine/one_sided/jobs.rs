//! READs and WRITEs. Each is posted in pieces, so that a long one shows that the peer is alive, and
//! so that the link's frames never wait behind much.

use verbus_cm::Slot;
use verbus_verbs::Remote;

use crate::link::rc::engine::Engine;
use crate::link::rc::sizes::PIECES_POSTED;
use crate::link::rc::state::{Job, LinkPhase, Local, Piece, Purpose};
use crate::link::{LinkEvent, LinkId, Transfer};
use crate::stats::Counter;

/// The gets and puts that may wait for room in the send queue.
const JOBS_MAX: usize = 256;
/// Shorter pieces share a completion with the rest of their chain.
const SIGNALLED_FROM: usize = 64 << 10;

impl Engine {
    pub fn transfer(&mut self, slot: Slot, transfer: Transfer) -> Option<Transfer> {
        let has_room = self.has_one_sided(slot)
            && (self.links[slot].as_mut()).is_some_and(|it| it.one_sided().jobs.len() < JOBS_MAX);
        let memory = has_room.then(|| self.register(slot, &transfer.local));
        let Some(memory) = memory.flatten() else {
            return Some(transfer);
        };
        let job = Job {
            purpose: match transfer.is_write {
                true => Purpose::Put,
                false => Purpose::Get,
            },
            local: Local::Registered(memory),
            remote: Remote {
                address: transfer.remote.address,
                key: transfer.remote.key,
            },
            offset: 0,
        };
        self.add_job(slot, job);
        None
    }

    pub(super) fn add_job(&mut self, slot: Slot, job: Job) -> Option<()> {
        self.links[slot].as_mut()?.one_sided().jobs.push_back(job);
        self.advance_one_sided(slot)
    }

    /// Stages pieces of the waiting jobs, as far as the send queue should take them.
    pub(super) fn advance_jobs(&mut self, slot: Slot) -> Option<()> {
        let link = self.links[slot].as_deref_mut()?;
        let send_qp = self.send_qps.get_mut(link.open_send_qp)?.as_deref_mut()?;
        let queues = self.polled_queues[link.queues_id].as_deref_mut()?;
        let state = link.one_sided.as_deref_mut()?;
        while let Some(job) = state.jobs.front_mut()
            && send_qp.has_piece_room(state.pieces.len())
            && state.bytes_posted < PIECES_POSTED * queues.piece_len
        {
            let (sends, is_first) = (&mut send_qp.sends, state.pieces.is_empty());
            let position = sends.position();
            let remote = Remote {
                // A peer may name any address, and the device then refuses it.
                address: job.remote.address.wrapping_add(job.offset as u64),
                ..job.remote
            };
            let (len, total, copy_to) = match &job.local {
                Local::Registered(memory) => {
                    let total = memory.span().len();
                    let len = (total - job.offset).min(queues.piece_len);
                    if len >= SIGNALLED_FROM {
                        sends.signal_next();
                    }
                    let part = memory.slice(job.offset..job.offset + len);
                    match job.purpose {
                        Purpose::Put => sends.write_span(part, remote),
                        _ => sends.read_span(part, remote),
                    }
                    (len, total, None)
                }
                Local::Copied(span) => {
                    let may_take = is_first || queues.free_buffers.len() > queues.free_low;
                    let Some(buffer) = queues.free_buffers.pop_if(|_| may_take) else {
                        break;
                    };
                    let len = (span.len() - job.offset).min(buffer.capacity());
                    sends.read(buffer, len, remote, &link.to);
                    link.row.add(Counter::BytesCopied, len as u64);
                    let part = span.slice(job.offset..job.offset + len);
                    (len, span.len(), Some(part))
                }
                // Its completion keeps the event in its place among the others.
                Local::Discarded => {
                    sends.probe(&link.to);
                    (0, 0, None)
                }
            };
            job.offset += len;
            let (purpose, is_last) = (job.purpose, job.offset == total);
            state.bytes_posted += len;
            state.pieces.push_back(Piece {
                position,
                len,
                purpose,
                is_last,
                copy_to,
            });
            if is_last {
                state.jobs.pop_front();
            }
        }
        // No completion of its own will bring it back here.
        if state.pieces.is_empty() && !state.jobs.is_empty() {
            self.queue_control(slot);
        }
        Some(())
    }

    /// Reports the jobs that a successful completion has ended, and posts more.
    pub fn finish_one_sided(&mut self, slot: Slot, events: &mut Vec<LinkEvent>) -> Option<()> {
        let link = self.links[slot].as_deref_mut()?;
        let state = link.one_sided.as_deref_mut()?;
        let sends = &mut self.send_qps[slot].as_mut()?.sends;
        let queues = self.polled_queues[link.queues_id].as_mut()?;
        queues.spare_windows.extend(sends.take_closed_windows());
        if !matches!(link.phase, LinkPhase::Up) {
            return None;
        }
        state.is_recent = true;
        let mut has_fetched = false;
        while let Some(piece) = state.pieces.front()
            && sends.has_completed(piece.position.wrapping_add(1))
        {
            let piece = state.pieces.pop_front()?;
            state.bytes_posted -= piece.len;
            if !piece.is_last {
                continue;
            }
            let has_read = piece.purpose != Purpose::Put && piece.len > 0;
            link.row.add(Counter::RemoteReads, has_read.into());
            if piece.purpose == Purpose::Fetch {
                link.flow.rendezvous_fetched();
                has_fetched = true;
                events.push(LinkEvent::Landed(slot as LinkId));
            } else {
                events.push(LinkEvent::Transferred(slot as LinkId));
            }
        }
        if has_fetched {
            // Now, so that the sender refills the link while the application reads this body.
            self.send_control(slot);
        } else {
            self.advance_one_sided(slot);
        }
        self.flush(slot)
    }
}
