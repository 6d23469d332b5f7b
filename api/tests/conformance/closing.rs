//! A flush or a close delivers the replies that a node's servers have accepted.

use std::time::Duration;

use verbus::{ErrorKind, Reply};

use crate::harness::*;

conformance! {
    unicast:
        replies_survive_a_flush_and_an_exit,
        replies_survive_a_close_and_an_exit,
        a_close_that_cannot_deliver_replies_says_so,
        a_close_does_not_wait_for_a_client_that_has_left;
    network:
        replies_of_a_dropped_server_survive_a_flush_and_an_exit,
        a_close_says_that_a_dropped_server_could_not_deliver;
}

/// Together they are more than a connection and the kernel hold, so some wait in the server.
const REQUESTS: usize = 12;
const REPLY_LEN: usize = 1 << 20;
const OPTIONS: &str = "max_message=1MiB&ring=64KiB";

fn take_requests(desk: &mut Desk) -> Vec<Reply> {
    (0..REQUESTS).map(|_| desk.take().1).collect()
}

fn answer(replies: Vec<Reply>) {
    for (reply, number) in replies.into_iter().zip(0..) {
        reply.send(&payload(number, REPLY_LEN)).unwrap();
    }
}

/// Answers, does as `how` says, and dies with no chance to send more.
fn answer_and_exit(place: &Place, how: &str) {
    let mut desk = place.desk(&format!("{OPTIONS}&linger=30s"));
    answer(take_requests(&mut desk));
    if how == "drop" {
        drop(desk.server);
    }
    match how {
        "close" => desk.node.close().unwrap(),
        _ => desk.node.flush(PATIENCE).unwrap(),
    }
    // SAFETY: it only ends the process.
    unsafe { libc::_exit(0) }
}

fn replies_survive(place: &Place, how: &str) {
    let (_server, mut caller) = (place.spawn(answer_and_exit, how), place.caller(OPTIONS));
    let ids = [(); REQUESTS].map(|()| caller.request(b"", distant()));
    for (id, number) in ids.into_iter().zip(0..) {
        assert!(caller.outcome(id).unwrap() == payload(number, REPLY_LEN));
    }
}

fn replies_survive_a_flush_and_an_exit(place: &Place) {
    replies_survive(place, "flush");
}

fn replies_survive_a_close_and_an_exit(place: &Place) {
    replies_survive(place, "close");
}

fn replies_of_a_dropped_server_survive_a_flush_and_an_exit(place: &Place) {
    replies_survive(place, "drop");
}

fn ask_and_hold(place: &Place, _: &str) {
    let mut caller = place.connected_caller("");
    for _ in 0..REQUESTS {
        caller.request(b"", distant());
    }
    hold();
}

fn a_close_that_cannot_deliver_replies_says_so(place: &Place) {
    let mut desk = place.desk(&format!("{OPTIONS}&linger=100ms"));
    let client = place.spawn(ask_and_hold, "");
    let replies = take_requests(&mut desk);
    client.freeze();
    answer(replies);
    let late = desk.node.flush(Duration::from_millis(20)).unwrap_err();
    let failure = desk.node.close().unwrap_err();
    assert_eq!([late.kind(), failure.kind()], [ErrorKind::TimedOut; 2]);
    assert_says(&late, &[&place.address, "replies"]);
    assert_says(&failure, &[&place.address, "replies", "?linger="]);
}

fn a_close_says_that_a_dropped_server_could_not_deliver(place: &Place) {
    let mut desk = place.desk("linger=100ms");
    let client = place.spawn(ask_and_hold, "");
    let (_, reply) = desk.take();
    client.freeze();
    reply.send(&vec![0; REQUESTS * REPLY_LEN]).unwrap();
    drop(desk.server);
    let failure = desk.node.close().unwrap_err();
    assert_says(&failure, &[&place.address, "replies", "?linger="]);
    desk.node.take_warning(ErrorKind::PeerLost);
    desk.node.close().unwrap();
}

fn a_close_does_not_wait_for_a_client_that_has_left(place: &Place) {
    let mut desk = place.desk(&format!("{OPTIONS}&linger=30s"));
    let mut client = place.spawn(ask_and_hold, "");
    answer(take_requests(&mut desk));
    client.release();
    desk.node.close().unwrap();
}
