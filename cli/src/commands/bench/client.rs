//! The client: it proposes the plan, measures and reports.

use std::path::Path;
use std::time::{Duration, Instant};

use verbus::{Client, Subscriber};
use verbus_harness::results::{FORMAT_VERSION, Kind, Report};
use verbus_harness::stats::{RoundTrip, Times};
use verbus_harness::workload::Endpoint;
use verbus_harness::{Fault, Link, machine};

use super::handshake::{self, DATA_TOPIC, ECHO_NAME};
use super::idle::{Idle, Needed};
use super::kit::is_software;
use super::lanes;
use super::links::{Requests, Streams, Subscribers};
use super::plan::{Location, Plan, TIME_MAX};
use crate::address;
use crate::notice::notice;
use crate::session::Session;
use crate::status::Result;

const WARMUP_ITEMS_PER_POLL: usize = 1024;

/// What arrived after the warm-up.
pub struct Measured {
    pub messages: u64,
    pub lost: u64,
    pub time: Duration,
    pub round_trips: Option<RoundTrip>,
}

/// Runs the plan against each session's server. Only `rate` takes several, which is a fan-in.
pub fn run(ends: &mut [(Session, &str)], plan: Plan) -> Result<Report> {
    let mut accepted = Vec::new();
    for (session, address) in &mut *ends {
        plan.check_fits(&session.node)?;
        accepted.push(handshake::propose(session, address, plan)?);
    }
    let ((session, address), server) = (&ends[0], accepted[0].server.clone());
    let mut idle = Idle::new(session, address);
    let outbound = accepted[0].outbound.take();
    let mut inbound: Vec<_> = accepted.into_iter().filter_map(|it| it.inbound).collect();

    let measured = if plan.kind == Kind::Requests {
        lanes::measure(session, address, plan)?
    } else if plan.kind.is_one_sided() {
        super::transfers::measure(session, idle, plan)?
    } else if plan.uses_requests {
        let mut client = session.node.client(ECHO_NAME)?;
        // Connecting is no part of a round trip.
        let first = client.call(&vec![0; plan.size], session.timeout);
        first.map_err(|cause| idle.failure(cause))?;
        idle.needs(Needed::SessionPeer);
        let measured = measure_requests(&mut client, idle, plan)?;
        // The figures stand, whether or not the server hears that we are done.
        let _ = client.call(&[0][..usize::from(plan.size == 0)], session.timeout);
        measured
    } else if let Some(mut outbound) = outbound {
        session.wait_for_subscribers(&outbound.pings, 1)?;
        let (publisher, subscriber) = (&mut outbound.pings, inbound.first_mut());
        let mut link = Streams::<false> {
            publisher,
            subscriber,
            subscribers_min: 0,
            idle,
        };
        let measured = measure_echoes(&mut link, plan).map_err(|fault| link.idle.explain(fault))?;
        let _ = outbound.node.close();
        measured
    } else {
        measure_one_way(inbound, idle, plan)?
    };

    let (here, peers_if) = (Location::here(), |kind| {
        if plan.kind == kind { plan.peers } else { 1 }
    });
    let report = Report {
        format_version: FORMAT_VERSION,
        benchmark: plan.kind,
        address: address.to_string(),
        size: plan.size,
        batch: plan.batch,
        request: plan.uses_requests,
        subscribers: peers_if(Kind::Fanout),
        clients: peers_if(Kind::Requests),
        lanes: plan.lanes,
        requested_msgs_per_s: plan.rate,
        round_trips: measured.round_trips,
        client_cpu: here.cpu,
        server_cpu: server.cpu,
        shared_cpu: here == server,
        emulated: is_emulated(address),
        ..Report::default()
    };
    Ok(report.with_counts(measured.messages, measured.lost, measured.time))
}

pub fn announce(Plan { time, warmup, .. }: Plan) {
    notice!("measuring for {time:?}, after {warmup:?} of warm-up");
}

pub fn measure_requests<'a>(
    client: &'a mut Client,
    idle: Idle<'a>,
    plan: Plan,
) -> Result<Measured> {
    let mut link = Requests {
        client,
        request: vec![0; plan.size],
        deadline: Instant::now() + 3 * TIME_MAX,
        keeps_order: plan.lanes == 1,
        idle,
    };
    measure_echoes(&mut link, plan).map_err(|fault| link.idle.explain(fault))
}

fn measure_echoes(link: &mut impl Link, plan: Plan) -> Result<Measured, Fault> {
    announce(plan);
    let (mut end, mut times) = (Endpoint::new(plan.size, 0), Times::default());
    let mut phase = |time| {
        times.clear();
        let (earlier, start) = (end.inbox.received(), Instant::now());
        match plan.kind {
            Kind::Latency => end.round_trips(link, plan.load(time), &mut times)?,
            _ => end.pipeline(link, plan.load(time))?,
        }
        Ok((end.inbox.received() - earlier, start.elapsed()))
    };
    phase(plan.warmup)?;
    let (messages, time) = phase(plan.time)?;
    let round_trips =
        (plan.kind == Kind::Latency).then(|| RoundTrip::of(&times).supported_by(times.count()));
    Ok(Measured {
        messages,
        lost: end.inbox.lost,
        time,
        round_trips,
    })
}

/// Counts what follows the warm-up, timed from the last poll that had only warm-up to the end.
fn measure_one_way(inbound: Vec<Subscriber>, idle: Idle<'_>, plan: Plan) -> Result<Measured> {
    let streams = inbound.into_iter().map(|it| (it, 0)).collect();
    let (mut link, mut end) = (Subscribers { streams, idle }, Endpoint::new(plan.size, 0));
    let (mut start, mut warmed, mut is_warm) = (Instant::now(), 0, false);
    let mut count = || {
        while !is_warm && end.inbox.fault.is_none() {
            // The first item, which is warm-up or a gap, comes when the server has all its clients.
            let before = end.inbox.next;
            let limit = if before == 0 {
                1
            } else {
                WARMUP_ITEMS_PER_POLL
            };
            link.poll_with(limit, &mut end.inbox, |message| {
                is_warm |= message.topic() == DATA_TOPIC;
                warmed += u64::from(!is_warm);
            });
            if end.inbox.next == before && end.inbox.fault.is_none() {
                link.idle(false, Duration::MAX)?;
                continue;
            } else if before == 0 {
                announce(plan);
            }
            if !is_warm {
                start = Instant::now();
            }
            link.progressed()?;
        }
        end.drain(&mut link, u64::MAX)
    };
    count().map_err(|fault| link.idle.explain(fault))?;
    let (messages, lost) = (end.inbox.received() - warmed, end.inbox.lost);
    Ok(Measured {
        messages,
        lost,
        time: start.elapsed(),
        round_trips: None,
    })
}

/// Whether traffic on `address` surely goes through an emulated CPU or a software device.
fn is_emulated(address: &str) -> bool {
    let has_no_adapter = || {
        let all = Path::new(super::kit::DEVICES).read_dir();
        all.is_ok_and(|all| all.flatten().all(|device| is_software(&device.path())))
    };
    machine::is_emulated_cpu(&machine::cpu())
        || address::scheme(address).starts_with("rdma") && has_no_adapter()
}
