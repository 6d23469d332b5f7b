//! The server: it sends for `rate` and `fanout`, and otherwise echoes. It serves one run.

use std::time::Duration;

use verbus::{Publisher, Server};
use verbus_harness::Fault;
use verbus_harness::results::Kind;
use verbus_harness::workload::{Endpoint, Load};

use super::handshake::{self, ALL_TOPICS, DATA_TOPIC, Inbound, WARMUP_TOPIC};
use super::idle::{Idle, Needed};
use super::lanes;
use super::links::Streams;
use crate::address::with_place;
use crate::session::Session;
use crate::status::Result;

const ECHOES_PER_POLL: usize = 64;

/// An echo answers after about this much, so that large messages go both ways at once.
const ECHO_BYTES_PER_POLL: usize = 256 << 10;

/// `cpus` are for its lanes, if the plan has any. It calls `ready` once it has its clients.
pub fn run(
    session: &mut Session,
    address: &str,
    cpus: &[usize],
    ready: impl FnOnce(),
) -> Result<()> {
    let data = session.node.publisher(DATA_TOPIC)?;
    let address = with_place(address, &session.node.address());
    match serve(session, &address, cpus, data, ready) {
        // No flush first: the client's clock runs until it has the end.
        Ok(()) => Ok(session.node.close()?),
        failure => session.end_stream(failure),
    }
}

fn serve(
    session: &mut Session,
    address: &str,
    cpus: &[usize],
    mut data: Publisher,
    ready: impl FnOnce(),
) -> Result<()> {
    let (plan, inbound) = handshake::await_clients(session, address, &data)?;
    ready();
    let (mut idle, mut end) = (Idle::new(session, address), Endpoint::new(plan.size, 0));
    if let Inbound::Requests { mut echo, _plans } = inbound {
        match plan.kind {
            Kind::Requests => lanes::serve(session, address, cpus, plan, echo),
            Kind::Get | Kind::Put => super::transfers::serve(idle, echo, plan),
            _ => {
                echo_requests(&mut idle, &mut echo, plan.size).map_err(|fault| idle.explain(fault))
            }
        }
    } else if plan.has_way_back() {
        let mut pings = match inbound {
            Inbound::Stream(pings) => pings,
            _ => handshake::open_way_back(address, plan.way_back)?.subscriber(ALL_TOPICS)?,
        };
        let fitting = (ECHO_BYTES_PER_POLL / plan.size.max(1)).clamp(1, ECHOES_PER_POLL) as u64;
        let limit = if plan.kind == Kind::Duplex && plan.batch == 1 {
            fitting
        } else {
            plan.batch
        };
        let mut link = Streams::<true> {
            publisher: &mut data,
            subscriber: Some(&mut pings),
            subscribers_min: 0,
            idle,
        };
        let echoed = end.echo(&mut link, Load::of(u64::MAX).in_batches(plan.batch), limit);
        echoed.map_err(|fault| link.idle.explain(fault))
    } else {
        drop(inbound);
        let publisher = &mut session.node.publisher(WARMUP_TOPIC)?;
        let mut link = Streams::<false> {
            publisher,
            subscriber: None,
            subscribers_min: plan.peers,
            idle,
        };
        let warmed = end.stream(&mut link, plan.load(plan.warmup));
        link.publisher = &mut data;
        let sent = warmed.and_then(|()| end.stream(&mut link, plan.load(plan.time)));
        sent.map_err(|fault| link.idle.explain(fault))
    }
}

/// Answers each request with its bytes, until one of another size says that the client is done.
fn echo_requests(idle: &mut Idle<'_>, server: &mut Server, size: usize) -> Result<(), Fault> {
    let mut is_done = false;
    idle.needs(Needed::SessionPeer);
    while !is_done {
        let requests = server.poll(ECHOES_PER_POLL, |request, reply| {
            is_done |= request.bytes().len() != size;
            // It fitted as a request.
            let _ = reply.send(request.bytes());
        });
        match requests {
            0 => idle.wait(&[&*server], Duration::MAX)?,
            _ => idle.progressed()?,
        }
    }
    Ok(())
}
