//! The quick seeds. `cargo run --release -p verbus-sim` runs any number more.

use verbus_proto::time::MICROSECOND;
use verbus_sim::group::{self, Setup};
use verbus_sim::network::Impairments;
use verbus_sim::session::{self, Fault};
use verbus_sim::{calls, connected, history, link, run_seeds};

#[test]
fn a_seed_always_gives_the_same_run() {
    assert_eq!(link::run(1), link::run(1));
    assert_eq!(session::run(1), session::run(1));
    assert_eq!(
        group::run(Setup::faulty(1, 5)),
        group::run(Setup::faulty(1, 5))
    );
}

#[test]
fn a_datagram_link_delivers_everything_or_breaks() {
    let outcome = run_seeds(0..300, link::run);
    assert!(
        outcome.retransmits > 1000 && outcome.breaks > 10,
        "{outcome:?}"
    );
}

#[test]
fn a_group_accounts_for_every_message_through_every_fault() {
    let outcome = run_seeds(0..300, |seed| {
        group::run(Setup::faulty(seed, 1 + seed as usize % 12))
    });
    assert!(
        outcome.retransmits > 1000 && outcome.breaks > 10,
        "{outcome:?}"
    );
    assert!(
        outcome.lost > 0 && outcome.delivered > outcome.lost,
        "{outcome:?}"
    );
}

#[test]
fn so_does_a_group_of_a_thousand() {
    let outcome = run_seeds(0..3, |seed| group::run(Setup::faulty(seed, 1000)));
    assert!(
        outcome.retransmits > 0 && outcome.breaks > 0 && outcome.delivered > outcome.lost,
        "{outcome:?}"
    );
}

#[test]
fn a_thousand_receivers_send_under_ten_naks_for_a_shared_loss() {
    let outcome = run_seeds(0..3, |seed| group::run(Setup::shared_loss(seed, 1000)));
    assert!(
        outcome.shared_losses > 10 && outcome.lost == 0,
        "{outcome:?}"
    );
    assert!(outcome.naks < 10 * outcome.shared_losses, "{outcome:?}");
    assert!(
        outcome.retransmits <= 2 * outcome.shared_losses,
        "{outcome:?}"
    );
}

#[test]
fn a_gated_sender_loses_nothing_however_small_its_retransmit_buffer() {
    let outcome = run_seeds(0..100, |seed| {
        group::run(Setup {
            has_outages: false,
            is_gated: true,
            retransmit_buffer: 0,
            ..Setup::faulty(seed, 10)
        })
    });
    assert!(
        outcome.lost == 0 && outcome.retransmits > 1000,
        "{outcome:?}"
    );
}

#[test]
fn a_gated_sender_overtakes_only_the_receiver_that_asks_for_it() {
    let outcome = run_seeds(0..40, |seed| {
        group::run(Setup {
            has_outages: false,
            is_gated: true,
            has_dropper: true,
            retransmit_buffer: 0,
            ..Setup::faulty(seed, 4)
        })
    });
    assert!(outcome.lost > 1000, "{outcome:?}");
}

#[test]
fn a_flood_costs_the_receivers_no_message_and_gets_few_of_its_retransmits() {
    let outcome = run_seeds(0..10, |seed| group::run(Setup::flooded(seed, 4)));
    assert_eq!((outcome.delivered, outcome.lost), (10 * 4 * 600, 0));
    // The pace alone would allow over 10,000 in each run.
    assert!((5000..30_000).contains(&outcome.retransmits), "{outcome:?}");
}

#[test]
fn a_gated_sender_loses_nothing_however_little_room_its_receivers_have() {
    let outcome = run_seeds(0..40, |seed| {
        group::run(Setup {
            has_outages: false,
            has_tight_memory: true,
            is_gated: true,
            ..Setup::faulty(seed, 4)
        })
    });
    assert!(
        outcome.lost == 0 && outcome.retransmits > 1000,
        "{outcome:?}"
    );
}

#[test]
fn a_loss_on_one_of_two_paths_costs_no_retransmit() {
    let outcome = run_seeds(0..20, |seed| {
        group::run(Setup {
            has_two_paths: true,
            reorder: 20 * MICROSECOND,
            ..Setup::shared_loss(seed, 5)
        })
    });
    assert!(
        outcome.shared_losses > 0 && outcome.delivered == 20 * 5 * 600,
        "{outcome:?}"
    );
    assert_eq!((outcome.naks, outcome.retransmits), (0, 0));
}

#[test]
fn without_loss_packets_do_not_grow_with_receivers() {
    let packets = |receivers| {
        let impairments = Impairments {
            delay: MICROSECOND,
            ..Impairments::default()
        };
        run_seeds(0..5, |seed| {
            group::run(Setup {
                impairments,
                ..Setup::clean(seed, receivers)
            })
        })
        .packets
    };
    let (one, hundred) = (packets(1), packets(100));
    assert!(
        hundred * 10 < one * 11,
        "{one} packets for one, {hundred} for a hundred"
    );
}

#[test]
fn no_request_is_served_twice_or_late_whatever_the_clocks_and_the_losses() {
    let outcome = run_seeds(0..40, calls::run);
    assert!(
        outcome.retransmits > 100 && outcome.lost > 1000 && outcome.delivered > outcome.lost,
        "{outcome:?}"
    );
    for fault in [calls::Fault::TakesBackAll, calls::Fault::TrustsTheWayThere] {
        let run = |seed| std::panic::catch_unwind(|| calls::run_with(seed, Some(fault)));
        assert!((0..40).any(|seed| run(seed).is_err()), "{fault:?}");
    }
}

#[test]
fn connections_that_share_receives_never_lack_one_and_drain() {
    let outcome = run_seeds(0..100, connected::run);
    assert!(
        outcome.delivered > 100_000 && outcome.breaks > 10,
        "{outcome:?}"
    );
}

#[test]
fn subscribers_get_what_they_are_owed_through_every_fault() {
    let outcome = run_seeds(0..400, session::run);
    assert!(outcome.changes > 1000, "{outcome:?}");
    assert!(
        outcome.breaks > 1000 && outcome.lost > 1000 && outcome.delivered > outcome.lost,
        "{outcome:?}"
    );
}

#[test]
fn mirrors_keep_a_stream_whole_while_one_of_them_has_it() {
    let outcome = run_seeds(0..200, session::mirrors::run);
    assert!(
        outcome.breaks > 10 && outcome.lost > 1000 && outcome.delivered > outcome.lost,
        "{outcome:?}"
    );
}

#[test]
fn the_oracle_catches_each_fault_that_is_put_in() {
    for fault in Fault::ALL {
        let run = |seed| std::panic::catch_unwind(|| session::run_with(seed, Some(fault)));
        assert!((0..3000).any(|seed| run(seed).is_err()), "{fault:?}");
    }
}

#[test]
fn a_subscriber_with_archives_gets_once_whatever_any_of_them_has() {
    // In order: a checkpoint while a new stream waits for its place, a last value in another's gap, a
    // stream that an idle round finds, an archive that stores a message after its gap, a stream that
    // comes and goes during a replay, and a restart beside a half-listed catalogue.
    let _ = [10_137, 13_302, 39_464, 139_394, 269_212, 356_123].map(history::run);
    let outcome = run_seeds(0..300, history::run);
    assert!(outcome.lost > 0 && outcome.breaks > 100, "{outcome:?}");
}
