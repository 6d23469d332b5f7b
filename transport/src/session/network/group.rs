//! What a stream or a dial does differently on a multicast group.
//!
//! To its stream a group is one subscriber that wants everything. The real ones are its *members*.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::time::Instant;

use verbus_proto::retransmit::group::{Progress, subscriber_of};
use verbus_proto::stream::Control;
use verbus_proto::stream::cursor::Cursor;
use verbus_proto::wire::SessionInfo;
use verbus_proto::wire::handshake::Answer;
use verbus_proto::wire::sequence::distance;
use verbus_proto::wire::topic::Filter;

use super::Network;
use super::connection::ConnectionState;
use super::outbound::{OutboundStream, SubscriberCursor};
use super::turn::{Attempt, FabricSlot, LinkRef, Owner};
use crate::error::Error;
use crate::events::{Event, Peer, Role};
use crate::link::NewLink;
use crate::state::peer::{ConnectedPeer, PeerCounters};

/// A stream's group.
pub struct Broadcast {
    link: LinkRef,
    members: HashMap<u64, (Peer, ConnectedPeer)>,
}

impl OutboundStream {
    /// A group keeps the start of the stream itself, so it must be told.
    pub fn end_grace(&mut self, fabrics: &mut [FabricSlot]) {
        if let Some(Broadcast { link, .. }) = self.broadcast
            && let Some(fabric) = fabrics[link.fabric].fabric.as_group()
        {
            fabric.end_grace(link.id);
        }
    }

    /// No message before this one can reach a subscriber any more.
    pub fn kept_from(&self, fabrics: &mut [FabricSlot]) -> u64 {
        let tail = self.log.tail().sequence;
        let retained = self.broadcast.as_ref().and_then(|Broadcast { link, .. }| {
            let fabric = fabrics[link.fabric].fabric.as_group()?;
            Some(fabric.oldest_message(link.id))
        });
        tail.wrapping_sub(distance(retained.unwrap_or(tail), tail))
    }

    pub fn sample_members(&mut self, fabrics: &mut [FabricSlot]) {
        let head = self.log.head().sequence;
        let unsent = (self.subscriptions.first()).map_or(0, |it| distance(it.sent_until, head));
        // A report is measured against the stream as it was then.
        self.each_member(fabrics, |_, presence, progress| {
            presence.sample_lag(progress.read, progress.head.wrapping_add(unsent));
        });
    }

    /// The members that lack messages, and how many, from the furthest behind.
    pub fn members_behind(&mut self, fabrics: &mut [FabricSlot]) -> Vec<(u64, Peer)> {
        let (mut behind, head) = (Vec::new(), self.log.head().sequence);
        self.each_member(fabrics, |peer, _, progress| {
            let lacks = distance(progress.received, head) * u64::from(!progress.may_drop);
            behind.push((lacks, peer.clone()));
        });
        behind.retain(|(count, _)| *count > 0);
        behind.sort_by_key(|(count, _)| Reverse(*count));
        behind
    }

    fn each_member(
        &mut self,
        fabrics: &mut [FabricSlot],
        mut visit: impl FnMut(&Peer, &mut ConnectedPeer, Progress),
    ) {
        if let Some(Broadcast { link, members }) = &mut self.broadcast
            && let Some(fabric) = fabrics[link.fabric].fabric.as_group()
        {
            for (member, (peer, presence)) in members {
                if let Some(progress) = fabric.progress_of(link.id, *member) {
                    visit(peer, presence, progress);
                }
            }
        }
    }
}

impl Network {
    /// Subscribes the group to a new stream, if it listens on one.
    pub fn start_broadcast(&mut self, key: usize, listening: Attempt) {
        let (stream, fabric) = (&self.streams[key], listening.fabric);
        let Some(group) = self.fabrics[fabric].fabric.as_group() else {
            return;
        };
        let first = stream.log.head().sequence;
        let (id, new) = group.broadcast(listening.request_id, stream.publication.info);
        let cursor = Cursor::new(&stream.log, first, Filter::new([">"])).numbering_every_frame();
        let link = LinkRef { fabric, id };
        let connection = self.link_up(Owner::Stream(key), link, new);
        (
            self.connections[connection].state,
            self.connections[connection].deadline,
        ) = (ConnectionState::Subscribed, None);
        let stream = &mut self.streams[key];
        stream.subscriptions.push(SubscriberCursor {
            id: 0,
            connection,
            link,
            cursor,
            is_started: true,
            fast_path: None,
            sent_until: first,
        });
        stream.broadcast = Some(Broadcast {
            link,
            members: HashMap::new(),
        });
    }

    /// Takes a link from one of a group's publishers, which needs no handshake.
    pub fn heard(&mut self, link: LinkRef, (new, info, next): (NewLink, SessionInfo, u64)) {
        let Some(&Owner::Dial(dial)) = self.request_ids.get(&new.request_id) else {
            return self.fabrics[link.fabric].fabric.close(link.id);
        };
        let key = self.link_up(Owner::Dial(dial), link, new);
        if let Err(cause) = self.take_accept(dial, key, Answer::Stream { info, next }) {
            self.give_up(key, cause);
        }
    }

    /// Says which interface is in use, and lists the group's counters.
    pub fn joined(&mut self, owner: Owner, new: NewLink) {
        let (node, role, name, listed) = match owner {
            Owner::Stream(key) => {
                let OutboundStream {
                    node,
                    publication,
                    group_row,
                    ..
                } = &mut self.streams[key];
                (&*node, Role::Subscriber, publication.name(), group_row)
            }
            Owner::Dial(key) => {
                let dial = &mut self.dials[key];
                (
                    &dial.node,
                    Role::Publisher,
                    dial.name.clone(),
                    &mut dial.group_row,
                )
            }
            Owner::Lane(_) | Owner::Intake(_) => return,
        };
        let NewLink {
            local, remote, row, ..
        } = new;
        node.report(Event::Joined {
            group: remote.clone(),
            interface: local.clone(),
        });
        let peer = Peer {
            role,
            remote,
            local,
            stream: None,
            name: None,
            is_shm: false,
        };
        listed.get_or_insert_with(|| PeerCounters::new(node, &name, &peer, row));
    }

    /// Takes a member's arrival, or its departure and perhaps the cause.
    pub fn member_changed(
        &mut self,
        link: LinkRef,
        member: u64,
        change: Result<NewLink, Option<(Error, u64)>>,
    ) {
        self.set_timer(Instant::now());
        let Some(Owner::Stream(key)) = self.route(link).and_then(|key| self.connections[key].owner)
        else {
            return;
        };
        let stream = &mut self.streams[key];
        let Some(Broadcast { members, .. }) = &mut stream.broadcast else {
            return;
        };
        match change {
            Ok(NewLink {
                local,
                remote,
                name,
                row,
                ..
            }) => {
                let peer = Peer {
                    role: Role::Subscriber,
                    remote,
                    local,
                    stream: None,
                    name,
                    is_shm: false,
                };
                let name = stream.publication.name();
                let presence = ConnectedPeer::new(&stream.node, &name, peer.clone(), row);
                let group = self.fabrics[link.fabric].fabric.as_group();
                let progress = group.and_then(|group| group.progress_of(link.id, member));
                let Progress {
                    read: first,
                    may_drop,
                    ..
                } = progress.unwrap_or_default();
                (stream.publication).admit(member, subscriber_of(member), peer.clone(), [first; 2]);
                stream.publication.hear(member, Control::Progress(first));
                stream.publication.excuse_if(may_drop, member);
                members.insert(member, (peer, presence));
            }
            Err(loss) => {
                let read = loss.as_ref().map(|(_, read)| Control::Progress(*read));
                stream
                    .publication
                    .hear(member, read.unwrap_or(Control::Goodbye));
                stream.publication.remove(member);
                if let Some((_, mut presence)) = members.remove(&member) {
                    presence.cause = loss.map(|(cause, _)| cause);
                }
            }
        }
    }
}
