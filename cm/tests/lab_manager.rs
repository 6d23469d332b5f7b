//! The RC and XRC state machines, with no transport above them.

mod common;

use std::collections::HashSet;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use verbus_cm::error::{ErrorKind, Result, lost};
use verbus_cm::rc::{LaneRegistry, Listener, ListenerEvent};
use verbus_cm::{
    Config, Manager, ManagerEvent, NewConnection, QueueSource, Queues, Receives, Slot, XrcUse, xrc,
};
use verbus_lab::{Change, FAR, wait_for};
use verbus_proto::rc::Refusal;
use verbus_verbs::{Cq, Device, Pd, RecvQueue, RemoteSrq, SendQueue, Srq, sys};

/// Queues for this many connections, of whichever kind is asked for first.
struct Source(u32, Option<(Arc<Queues>, RecvQueue)>);

impl QueueSource for Source {
    type Tag = char;

    fn queues(&mut self, device: &Arc<Device>, is_xrc: bool, _: &char) -> Result<Arc<Queues>> {
        self.1.take_if(|(queues, _)| queues.xrc.is_some() != is_xrc);
        let (queues, _) = self.1.get_or_insert_with(|| {
            let (pd, cq) = (Pd::new(device).unwrap(), Cq::new(device, 1024).unwrap());
            let (srq, xrc) = match is_xrc {
                true => xrc::create_srq(&pd, &cq, 16, None).map(|(srq, xrc)| (srq, Some(xrc))),
                false => Ok((Srq::new(&pd, 16).unwrap(), None)),
            }
            .unwrap();
            let mut receives = RecvQueue::shared(Arc::clone(&srq));
            common::fill(&mut receives, &mut common::buffers(&pd, 512));
            let queues = Queues {
                id: 0,
                pd,
                cq,
                receives: Receives::Shared(srq),
                xrc,
                receive_len: 512,
                send_depth: 8,
                connections_max: self.0,
                connections: Default::default(),
            };
            (Arc::new(queues), receives)
        });
        Ok(Arc::clone(queues))
    }
}

/// A manager, and what it has reported.
struct Side {
    manager: Manager<Source>,
    config: Arc<Config>,
    senders: Vec<(Slot, SendQueue)>,
    connected: Vec<(Slot, NewConnection<char>)>,
    /// The other events, in words.
    log: Vec<String>,
}

impl Side {
    fn new(xrc: XrcUse, connections_max: u32) -> Self {
        let config = Config {
            xrc,
            inline: 32,
            ..Config::default()
        };
        Self {
            manager: Manager::new(Source(connections_max, None), Arc::default()).unwrap(),
            config: Arc::new(config),
            senders: Vec::new(),
            connected: Vec::new(),
            log: Vec::new(),
        }
    }

    fn poll(&mut self) {
        while let Some(event) = self.manager.poll(Instant::now()) {
            match event {
                ManagerEvent::SendQp(slot, qp, ..) => self.senders.push((slot, SendQueue::new(qp))),
                ManagerEvent::Connected(slot, connected) => self.connected.push((slot, *connected)),
                ManagerEvent::Ended(slot, reason) => {
                    self.log.push(format!("ended: {reason}"));
                    self.manager.release(slot);
                }
                ManagerEvent::Released(slot) => self.senders.retain(|(other, _)| *other != slot),
                ManagerEvent::ReceivesExhausted(id) => {
                    self.log.push(format!("{id} has no receives"))
                }
                ManagerEvent::DialFailed(tag, error) => {
                    self.log.push(format!("{tag} failed: {error:?}"))
                }
                ManagerEvent::Warning(tag, warning) => {
                    self.log.push(format!("{tag} warning: {warning}"))
                }
            }
        }
    }

    fn has_logged(&self, words: &str) -> bool {
        self.log.iter().any(|line| line.contains(words))
    }

    /// Sends on its first connection, and returns what `peer` receives.
    fn send_to(&mut self, peer: &mut Self, message: &[u8]) -> Vec<u8> {
        let connected = &self.connected[0].1;
        let sender = self
            .senders
            .iter_mut()
            .find(|it| it.0 == connected.send_slot);
        let to = RemoteSrq(connected.peer.srq);
        sender.unwrap().1.send_inline(message, &to).unwrap();
        let (queues, receives) = peer.manager.source().1.as_mut().unwrap();
        common::messages(&queues.cq, receives, 1).remove(0)
    }

    fn is_unused(&mut self) -> bool {
        self.manager.source().1.as_ref().unwrap().0.is_unused()
    }
}

struct Pair {
    client: Side,
    server: Side,
    listener: Listener,
    /// Services from this one up are absent.
    services: u16,
}

impl Pair {
    fn new(client: Side, server: Side) -> Self {
        Self {
            listener: Listener::bind((FAR, 0).into(), &server.config).unwrap(),
            client,
            server,
            services: 1,
        }
    }

    fn dial(&mut self, service_id: u16, tag: char) {
        let (to, config) = (self.listener.address(), Arc::clone(&self.client.config));
        self.client.manager.dial(to, service_id, config, tag);
    }

    #[track_caller]
    fn until(&mut self, mut is_done: impl FnMut(&mut Side, &mut Side) -> bool) {
        wait_for("the connection manager", || {
            match self.listener.poll(Instant::now()) {
                Some(ListenerEvent::Request(request)) if request.service_id() < self.services => {
                    (self.server.manager).accept(request, Arc::clone(&self.server.config), 's');
                }
                Some(ListenerEvent::Request(request)) => {
                    request.reject(&Refusal::Absent("no such service".into()));
                }
                _ => {}
            }
            self.client.poll();
            self.server.poll();
            is_done(&mut self.client, &mut self.server).then_some(())
        });
    }

    #[track_caller]
    fn connect(&mut self) {
        self.dial(0, 'c');
        self.until(|client, server| client.connected.len() + server.connected.len() == 2);
    }
}

fn connects_carries_and_disconnects(xrc: XrcUse) {
    // So few that only one handshake may be under way.
    let mut pair = Pair::new(Side::new(xrc, 4), Side::new(xrc, 4));
    pair.connect();
    let Pair { client, server, .. } = &mut pair;
    let ((slot, near), (_, far)) = (&client.connected[0], &server.connected[0]);
    let (slot, is_xrc) = (*slot, xrc != XrcUse::Never);
    assert_eq!(
        (near.tag, near.is_dialled, far.is_dialled),
        ('c', true, false)
    );
    assert_eq!((near.peer.link, far.peer.link), (far.name, near.name));
    assert_eq!((near.sends_first, far.sends_first), (!is_xrc, is_xrc));
    assert_eq!(near.send_slot != slot, is_xrc);
    assert_eq!(client.send_to(server, b"there"), b"there");
    assert_eq!(server.send_to(client, b"back"), b"back");

    client.manager.disconnect(slot, lost("finished"));
    pair.until(|client, server| client.is_unused() && server.is_unused());
    assert!(pair.client.has_logged("ended: finished"));
    assert!(
        pair.server
            .has_logged("ended: the peer closed the connection")
    );
}

#[test]
#[ignore = "needs the lab"]
fn rc_connects_carries_and_disconnects() {
    connects_carries_and_disconnects(XrcUse::Never);
}

#[test]
#[ignore = "needs the lab"]
fn xrc_connects_carries_and_disconnects() {
    connects_carries_and_disconnects(XrcUse::Required);
}

#[test]
#[ignore = "needs the lab"]
fn a_listener_that_declines_xrc_gets_rc_only_if_that_is_allowed() {
    let pair = |xrc| Pair::new(Side::new(xrc, 8), Side::new(XrcUse::Never, 8));
    let mut preferred = pair(XrcUse::Preferred);
    preferred.connect();
    assert!(
        preferred
            .client
            .has_logged("c warning: the listener has no XRC")
    );
    assert!(preferred.client.connected[0].1.queues.xrc.is_none());

    let mut required = pair(XrcUse::Required);
    required.dial(0, 'c');
    required.until(|client, _| client.has_logged("c failed: the listener has no XRC"));
}

#[test]
#[ignore = "needs the lab"]
fn a_refused_dial_gets_the_reason() {
    let mut pair = Pair::new(Side::new(XrcUse::Never, 8), Side::new(XrcUse::Never, 1));
    pair.dial(1, 'a');
    pair.until(|client, _| client.has_logged("a failed: no such service (Unreachable)"));
    pair.connect();
    pair.server.manager.confirm(pair.server.connected[0].0);
    pair.dial(0, 'b');
    pair.until(|client, server| {
        client.has_logged("b failed: the listener refused: the thread already has its limit of 1")
            && server.has_logged("s warning: refused")
    });
}

#[test]
#[ignore = "needs the lab"]
fn a_dial_to_a_silent_host_times_out_unless_it_is_cancelled() {
    let mut pair = Pair::new(Side::new(XrcUse::Never, 8), Side::new(XrcUse::Never, 8));
    Arc::make_mut(&mut pair.client.config).timeout = Duration::from_millis(500);
    let _loss = Change::wire_loss(100.0);
    pair.dial(0, 'a');
    pair.dial(0, 'b');
    assert!(pair.client.manager.deadline().is_some());
    pair.client.manager.cancel(|tag| *tag == 'a');
    pair.until(|client, _| client.has_logged("b failed: no answer within 500ms"));
    assert_eq!(
        (pair.client.log.len(), pair.client.manager.deadline()),
        (1, None)
    );
}

#[test]
#[ignore = "needs the lab"]
fn a_standby_listener_takes_over_the_port() {
    let config = Config::default();
    let first = Listener::bind((FAR, 0).into(), &config).unwrap();
    let address = first.address();
    let second = Listener::bind(address, &config).err().unwrap();
    assert_eq!(second.kind(), ErrorKind::InUse);
    let mut standby = Listener::standby(address, &config).unwrap();
    assert!(standby.poll(Instant::now()).is_none() && standby.deadline().is_some());
    drop(first);
    wait_for("the port", || {
        standby.poll(Instant::now());
        standby.deadline().is_none().then_some(())
    });
}

#[test]
fn a_lane_is_listed_while_it_has_its_file() {
    let directory = tempfile::tempdir().unwrap();
    let server: SocketAddr = "192.0.2.1:7000".parse().unwrap();
    let lanes = LaneRegistry::open(directory.path(), server).unwrap();
    let file = lanes.claim(3, 7001).unwrap().unwrap();
    assert!(lanes.claim(3, 7002).unwrap().is_none());
    assert_eq!(lanes.running(), [(3, 7001)]);
    drop(file);
    assert_eq!(lanes.running(), []);
    assert_eq!(directory.path().read_dir().unwrap().count(), 0);
}

#[test]
#[ignore = "needs the lab"]
fn connections_on_a_cached_route_have_flow_labels_of_their_own() {
    let mut pair = Pair::new(Side::new(XrcUse::Never, 64), Side::new(XrcUse::Never, 64));
    for count in 1..=3 {
        pair.dial(0, 'c');
        pair.until(|client, _| client.connected.len() == count);
    }
    let label = |(_, sender): &(Slot, SendQueue)| {
        let attributes = sender.qp().query(sys::ibv_qp_attr_mask::IBV_QP_AV);
        attributes.unwrap().ah_attr.grh.flow_label
    };
    let labels = HashSet::<u32>::from_iter(pair.client.senders.iter().map(label));
    assert!(labels.len() == 3 && !labels.contains(&0), "{labels:?}");
}

#[test]
#[ignore = "needs the lab"]
fn siw_names_a_closed_port() {
    let mut pair = Pair::new(Side::new(XrcUse::Never, 8), Side::new(XrcUse::Never, 8));
    let config = Arc::clone(&pair.client.config);
    pair.client.manager.dial((FAR, 9).into(), 0, config, 'c');
    pair.until(|client, _| client.has_logged("c failed: nothing listens on that port"));
}
