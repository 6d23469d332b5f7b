//! Connections as `udp://` runs them, on a path that loses nothing.

use verbus_proto::retransmit::packet::{Offer, Packet};
use verbus_proto::retransmit::{CloseReason, Connection};
use verbus_proto::time::{MICROSECOND, MILLISECOND, Nanos};

fn connect() -> [Connection<()>; 2] {
    let offer = Offer {
        key: 0,
        service_id: 0,
        channel: 0,
        first: 0,
        mtu: 1472,
        window: 512,
        liveness: 10_000 * MILLISECOND,
        doublings: 0,
    };
    [(); 2].map(|()| {
        let mut connection = Connection::new(0, 1, &offer, &offer);
        connection.control_congestion();
        connection.keep_alive_every(0, 350 * MILLISECOND, 0);
        connection
    })
}

/// Passes on what `from` has to send, and uses the frames.
fn carry(now: Nanos, from: &mut Connection<()>, to: &mut Connection<()>) {
    from.transmit(now, &mut |bytes: &mut [u8]| {
        to.receive(now, &Packet::parse(bytes).unwrap(), |_| Some(()));
        true
    });
    while to.pop().is_some() {
        to.release();
    }
}

#[test]
fn a_ping_pong_costs_one_packet_each_way() {
    let mut ends = connect();
    for turn in 0..2000 {
        let [from, to] = &mut ends;
        from.claim().unwrap();
        from.commit(32);
        carry(turn * 5 * MICROSECOND, from, to);
        ends.reverse();
    }
    assert_eq!(ends.map(|end| end.stats().sent), [1000; 2]);
}

#[test]
fn word_of_a_closed_port_ends_a_connection_only_if_the_peer_does_not_answer() {
    for (answers, ending) in [(true, None), (false, Some(CloseReason::Unreachable))] {
        let [mut ours, mut theirs] = connect();
        ours.doubt(0);
        for now in (0..150).map(|count| count * MILLISECOND) {
            carry(now, &mut ours, &mut theirs);
            if answers {
                carry(now, &mut theirs, &mut ours);
            }
        }
        assert_eq!(ours.close_reason(), ending);
    }
}

#[test]
fn a_packet_does_not_put_off_the_next_of_rare_keep_alives() {
    let [mut ours, mut theirs] = connect();
    ours.claim().unwrap();
    ours.commit(32);
    for now in (0..350).map(|count| count * MILLISECOND) {
        carry(now, &mut ours, &mut theirs);
        carry(now, &mut theirs, &mut ours);
    }
    let before = ours.stats().sent;
    carry(350 * MILLISECOND, &mut ours, &mut theirs);
    assert_eq!(ours.stats().sent, before + 1);
}
