//! The client: it proposes the plan, measures and reports.

use super::idle::Idle;
use super::latency::{self, Requests, Streams};
use super::meeting::{self, ALL_TOPICS, ECHO_NAME};
use super::payload::with_size;
use super::plan::{Kind, Plan, SEAT, Seat};
use super::rate;
use super::report::{Report, RoundTrips};
use crate::session::Session;
use crate::status::Result;

pub fn run(session: &Session, address: &str, plan: Plan) -> Result<Report> {
    plan.check_fits(&session.node)?;
    let sends_pings = plan.kind == Kind::Latency && !plan.uses_requests;
    let outbound = meeting::propose(session, address, plan, sends_pings)?;
    let mut inbound = session.node.subscriber(ALL_TOPICS)?;
    let server = meeting::first_message(session, &mut inbound, SEAT, "the server")?;
    let report = Report::new(address, plan, &Seat::here(), &server);
    let idle = Idle::new(session, address);

    let measured = if plan.uses_requests {
        drop(inbound);
        let client = &mut session.node.client(ECHO_NAME)?;
        let measured = with_size!(size = plan.size => {
            let request = vec![0; plan.size];
            latency::measure(Requests { client, request, size }, idle, plan)?
        });
        // The figures stand, whether or not the server hears that we are done.
        let _ = client.call(&[0][..usize::from(plan.size == 0)], session.timeout);
        measured
    } else if let Some(mut outbound) = outbound.filter(|_| sends_pings) {
        session.wait_for_subscribers(&outbound.pings, 1)?;
        let (pings, pongs) = (&mut outbound.pings, &mut inbound);
        let measured = with_size!(size = plan.size => {
            latency::measure(Streams { pings, pongs, size }, idle, plan)?
        });
        let _ = outbound.node.close();
        measured
    } else {
        let counted = with_size!(size = plan.size => rate::count(&mut inbound, idle, size)?);
        return Ok(report.with_counts(counted.messages, counted.lost, counted.time));
    };
    Ok(Report {
        round_trips: Some(RoundTrips::of(&measured.round_trips)),
        ..report.with_counts(measured.round_trips.len(), measured.lost, measured.time)
    })
}
