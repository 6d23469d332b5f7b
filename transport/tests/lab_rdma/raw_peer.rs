//! A peer made by hand from verbs, which can do what the fabric never would.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;
use std::{mem, ptr};

use verbus_cm::raw::{EventChannel, EventKind, Id, Parameters, PortSpace};
use verbus_mempool::{Buffer, SizeClass};
use verbus_proto::rc::{ConnectData, CreditPool, Descriptor, Flow, Header, Kind, LinkName};
use verbus_transport::config::Address;
use verbus_transport::link::{LinkId, ServiceId};
use verbus_verbs::{
    Access, CompletionBatch, ConnectedPeer, Cq, Pd, QpCapacity, QpConfig, QpKind, RecvQueue,
    SendQueue, Status, sys,
};

use crate::host::{Host, until};

const RECEIVES: u32 = 8;
const RECEIVE_LEN: u32 = 1024;

/// A bare connection that has asked for a link, with the answer.
pub fn request(address: &str, data: &[u8]) -> (Id, QpConfig, EventKind) {
    let (channel, to): (_, SocketAddr) = (
        EventChannel::new().unwrap(),
        Address::parse(address).unwrap().socket,
    );
    let next = || verbus_lab::wait_for("an event", || channel.next_event().unwrap()).kind;
    let mut id = Id::new(&channel, PortSpace::Tcp).unwrap();
    id.resolve_address(to, Duration::from_secs(1)).unwrap();
    next();
    id.resolve_route(Duration::from_secs(1)).unwrap();
    next();
    let device = id.device().unwrap();
    let config = QpConfig {
        kind: QpKind::Rc,
        pd: Pd::new(&device).unwrap(),
        cq: Cq::new(&device, 32).unwrap(),
        srq: None,
        capacity: QpCapacity {
            sends: 16,
            receives: RECEIVES,
            inline: 64,
        },
    };
    id.create_qp(&config).unwrap();
    let parameters = Parameters {
        rnr_retries: 7,
        reads_issued: 1,
        reads_served: 1,
        ..Parameters::default()
    };
    id.connect(&parameters, data).unwrap();
    (id, config, next())
}

pub struct RawPeer {
    /// What an honest peer would keep.
    pub flow: Flow,
    sends: SendQueue,
    receives: RecvQueue,
    config: QpConfig,
    /// What it reads into and writes from.
    memory: Buffer,
    _id: Id,
}

impl RawPeer {
    /// One that the listener has accepted, and that has said nothing.
    pub fn accepted(address: &str) -> Self {
        let connect_data = ConnectData {
            service_id: ServiceId::Stream.to_bits(),
            receive_len: RECEIVE_LEN,
            ..ConnectData::default()
        };
        let (id, config, EventKind::Established(offer)) =
            request(address, &connect_data.to_bytes())
        else {
            panic!("not accepted")
        };
        let classes = [(RECEIVE_LEN, RECEIVES), (256 << 10, 1)]
            .map(|(size, count)| SizeClass { size, count });
        let mut pool = config.pd.pool(&classes, Access::Local).unwrap();
        let qp = id.qp().unwrap();
        let mut receives = RecvQueue::own(Arc::clone(qp));
        (0..RECEIVES).for_each(|_| receives.receive(pool.take(0).unwrap()));
        receives.flush().unwrap();
        let name = ConnectData::parse(&offer.data).unwrap().link;
        Self {
            flow: Flow::new(LinkName::default(), name, 1),
            sends: SendQueue::new(Arc::clone(qp)),
            receives,
            config,
            memory: pool.take(0).unwrap(),
            _id: id,
        }
    }

    /// Speaks, and returns the link that this brings up at `server`.
    pub fn send_first(&mut self, server: &mut Host) -> LinkId {
        let before: Vec<_> = server.peers.keys().copied().collect();
        self.flow.send_first();
        self.send_update();
        until([&mut *server], |[it]| it.peers.len() > before.len());
        let is_new = |link: &LinkId| !before.contains(link);
        server.peers.keys().copied().find(is_new).unwrap()
    }

    pub fn send(&mut self, bytes: &[u8]) {
        self.sends.send_inline(bytes, &ConnectedPeer).unwrap();
    }

    /// Sends `count` frames, whatever its credit, as far as the peer's device takes them.
    pub fn flood(&mut self, count: u32) {
        let mut batch = CompletionBatch::default();
        for _ in 0..count {
            verbus_lab::wait_for("room to send", || {
                for completion in self.config.cq.poll(&mut batch).unwrap() {
                    self.sends.complete(completion, |_, _| ());
                }
                (self.sends.room() > 0).then_some(())
            });
            let frame = [self.flow.send_frame().to_bytes(), [0; 8]].concat();
            self.send(&frame);
        }
    }

    pub fn send_update(&mut self) {
        let update = self.flow.next_control().unwrap();
        self.send(update.bytes());
    }

    /// Takes what `server` sends until `is_done`, and returns the last descriptor among it.
    pub fn hear(
        &mut self,
        server: &mut Host,
        is_done: impl Fn(&Flow, Option<Descriptor>) -> bool,
    ) -> Option<Descriptor> {
        let (mut batch, mut descriptor) = (CompletionBatch::default(), None);
        until([server], |_| {
            for completion in self.config.cq.poll(&mut batch).unwrap() {
                assert_eq!(completion.status(), Status::SUCCESS);
                let Some(buffer) = self.receives.complete(completion) else {
                    continue;
                };
                let (header, body) = buffer[..completion.byte_len()].split_first_chunk().unwrap();
                let kind =
                    (self.flow).receive(Header::from_bytes(*header), body, &mut CreditPool::new(0));
                if kind.unwrap() == Kind::Rendezvous {
                    descriptor = Descriptor::parse(&body[..Descriptor::LEN]);
                }
            }
            is_done(&self.flow, descriptor)
        });
        descriptor
    }

    /// The bytes there, or `None` if the device refuses, which ends the connection.
    pub fn read(&mut self, place: Descriptor) -> Option<&[u8]> {
        self.reach(sys::ibv_wr_opcode::IBV_WR_RDMA_READ, place)
            .then(|| &self.memory[..place.len as usize])
    }

    /// Whether zeros could be written there.
    pub fn write(&mut self, place: Descriptor) -> bool {
        self.memory.fill(0);
        self.reach(sys::ibv_wr_opcode::IBV_WR_RDMA_WRITE, place)
    }

    fn reach(&mut self, opcode: sys::ibv_wr_opcode::Type, place: Descriptor) -> bool {
        const ID: u64 = 7;
        assert!(place.len as usize <= self.memory.capacity());
        let mut data = sys::ibv_sge {
            addr: self.memory.address(),
            length: place.len,
            lkey: self.memory.local_key(),
        };
        // SAFETY: zeros are a valid request, and `memory` is left alone until it has completed.
        let status = unsafe {
            let mut work: sys::ibv_send_wr = mem::zeroed();
            (work.wr_id, work.opcode, work.sg_list, work.num_sge) = (ID, opcode, &raw mut data, 1);
            work.send_flags = sys::ibv_send_flags::IBV_SEND_SIGNALED.0;
            work.wr.rdma = sys::rdma_t {
                remote_addr: place.address,
                rkey: place.key,
            };
            sys::ibv_post_send(self.sends.qp().as_raw(), &mut work, &mut ptr::null_mut())
        };
        assert_eq!(status, 0);
        let mut batch = CompletionBatch::default();
        let status = verbus_lab::wait_for("its completion", || {
            let completions = self.config.cq.poll(&mut batch).unwrap();
            let ours = completions.iter().find(|it| it.as_raw().wr_id == ID);
            ours.map(|completion| completion.as_raw().status)
        });
        use sys::ibv_wc_status::{IBV_WC_REM_ACCESS_ERR, IBV_WC_SUCCESS};
        assert!(
            [IBV_WC_SUCCESS, IBV_WC_REM_ACCESS_ERR].contains(&status),
            "status {status}"
        );
        status == IBV_WC_SUCCESS
    }
}
