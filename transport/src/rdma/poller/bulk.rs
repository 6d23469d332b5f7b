//! Large frames, which the receiver fetches by RDMA READ.
//!
//! A link gets its bulk buffers when large frames first wait, and sends those in pieces until both
//! ends have them. The sender's four match the receiver's four, so a descriptor always finds one
//! free, and a paused reader holds up no link but its own.

use std::collections::VecDeque;

use verbus_mempool::Buffer;
use verbus_proto::rc::{Descriptor, Flow, HEADER_LEN, Violation};
use verbus_verbs::Remote;

use super::Engine;
use super::link::Phase;
use crate::counters::Counter;
use crate::fabric::{Frame, LinkId, Notice};
use crate::rdma::post::{Order, Slot};
use crate::rdma::sizes::BULK_LEN;

/// One direction of a link's bulk frames.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::rdma) enum BulkSide {
    Outbound,
    Inbound,
}

#[derive(Default)]
pub(super) struct Bulk {
    /// What the peer reads, by bulk slot.
    outbound: Vec<Buffer>,
    /// Free buffers to read into.
    inbound: Vec<Buffer>,
    is_ordered: [bool; 2],
    /// What has arrived since the oldest unfinished read, in order.
    queue: VecDeque<Queued>,
}

enum Queued {
    /// A frame of this length that is being read.
    Fetching(u32),
    Ready(Frame),
}

impl Bulk {
    pub fn is_fetching(&self) -> bool {
        !self.queue.is_empty()
    }

    /// Puts a frame behind those that are being read.
    pub fn hold(&mut self, frame: Frame) {
        self.queue.push_back(Queued::Ready(frame));
    }

    /// Empties the queue of a link that delivers no more, and returns the receives in it.
    pub fn abandon(&mut self) -> impl Iterator<Item = Buffer> {
        self.queue.drain(..).filter_map(|queued| match queued {
            Queued::Ready(frame) => Some(frame.buffer),
            Queued::Fetching(_) => None,
        })
    }

    /// The buffer for the next bulk frame, if the peer has finished with it.
    pub fn next_outbound(&mut self, flow: &Flow) -> Option<&mut Buffer> {
        self.outbound.get_mut(flow.free_bulk_slot()?)
    }
}

impl Engine {
    /// Whether the link can send in bulk. If not yet, sets about it.
    #[cold]
    pub(super) fn prepare_bulk(&mut self, slot: Slot) -> bool {
        self.order_bulk(slot, BulkSide::Outbound);
        let link = self.links[slot].as_ref();
        link.is_some_and(|link| {
            link.flow.peer_takes_bulk()
                && link
                    .bulk
                    .as_ref()
                    .is_some_and(|bulk| !bulk.outbound.is_empty())
        })
    }

    pub(super) fn order_bulk(&mut self, slot: Slot, side: BulkSide) {
        let bulk = self.links[slot]
            .as_mut()
            .and_then(|link| link.bulk.as_mut());
        if bulk.is_some_and(|bulk| !std::mem::replace(&mut bulk.is_ordered[side as usize], true)) {
            self.orders.send(Order::Bulk(slot, side));
        }
    }

    pub(super) fn install_bulk(&mut self, slot: Slot, side: BulkSide, buffers: Vec<Buffer>) {
        let Some(link) = &mut self.links[slot] else {
            return;
        };
        let Some(bulk) = &mut link.bulk else { return };
        match side {
            BulkSide::Outbound => {
                bulk.outbound = buffers;
                link.flow.want_bulk();
            }
            BulkSide::Inbound => {
                bulk.inbound = buffers;
                bulk.queue.reserve(link.flow.window_max());
                link.flow.take_bulk();
                self.attend(slot);
            }
        }
    }

    /// Sends the descriptor of the bulk buffer that was claimed.
    pub(super) fn commit_bulk(&mut self, slot: Slot, len: usize) {
        let Some(link) = &mut self.links[slot] else {
            return;
        };
        let Some(buffer) = link
            .bulk
            .as_mut()
            .and_then(|bulk| bulk.next_outbound(&link.flow))
        else {
            return;
        };
        let descriptor = Descriptor {
            address: buffer.address(),
            key: buffer.keys().remote,
            len: len as u32,
        };
        let mut bytes = [0; HEADER_LEN + Descriptor::LEN];
        bytes[..HEADER_LEN].copy_from_slice(&link.flow.send_bulk().to_bytes());
        bytes[HEADER_LEN..].copy_from_slice(&descriptor.to_bytes());
        link.row.add(Counter::FramesSent, 1);
        self.send_small(slot, &bytes);
    }

    /// Starts reading the frame that a descriptor announces.
    pub(super) fn fetch(
        &mut self,
        slot: Slot,
        descriptor: Option<Descriptor>,
    ) -> Result<(), Violation> {
        let is_sound = |found: &Descriptor| (1..=BULK_LEN as u32).contains(&found.len);
        let Descriptor { address, key, len } = descriptor
            .filter(is_sound)
            .ok_or(Violation("a malformed descriptor"))?;
        let Some(link) = &mut self.links[slot] else {
            return Ok(());
        };
        let unasked = Violation("a bulk frame that there is no room for");
        let bulk = link.bulk.as_mut().ok_or(unasked)?;
        let buffer = bulk.inbound.pop().ok_or(unasked)?;
        bulk.queue.push_back(Queued::Fetching(len));
        link.update_express();
        if let Some(Some(wire)) = self.wires.get_mut(link.open_wire) {
            wire.sends
                .read(buffer, len as usize, Remote { address, key }, &link.to);
            self.flush_wire(slot);
        }
        Ok(())
    }

    /// Delivers a frame that has been read, and those that waited for it.
    pub(super) fn fetched(&mut self, slot: Slot, buffer: Buffer, notices: &mut Vec<Notice>) {
        let Some(link) = self.links[slot]
            .as_mut()
            .filter(|link| matches!(link.phase, Phase::Up))
        else {
            return;
        };
        let Some(bulk) = &mut link.bulk else { return };
        let Some(Queued::Fetching(len)) = bulk.queue.pop_front() else {
            return;
        };
        notices.push(Notice::Frame(
            slot as LinkId,
            Frame {
                buffer,
                range: 0..len,
            },
        ));
        while let Some(Queued::Ready(_)) = bulk.queue.front() {
            if let Some(Queued::Ready(frame)) = bulk.queue.pop_front() {
                notices.push(Notice::Frame(slot as LinkId, frame));
            }
        }
        link.row.add(Counter::FramesReceived, 1);
        link.row.add(Counter::RemoteReads, 1);
        link.flow.bulk_fetched();
        link.update_express();
        self.request_attention(slot);
    }

    /// Takes back a bulk frame's buffer. Its descriptor's receive was posted again long ago.
    #[cold]
    pub(super) fn release_bulk(&mut self, slot: Slot, buffer: Buffer) {
        let Some(link) = &mut self.links[slot] else {
            return;
        };
        if let (Some(bulk), Some(endpoint)) = (&mut link.bulk, &mut self.endpoints[link.site]) {
            bulk.inbound.push(buffer);
            link.flow.bulk_freed();
            link.flow.release(&mut endpoint.ledger);
            self.request_attention(slot);
        }
    }
}
