//! How large a thread's queues and pools are, from the link's rate and the memory allowed.

use super::{RECEIVES_PER_CONNECTION, RENDEZVOUS_SLOTS};

/// Released receives are posted again in chains of this many.
pub const REPOST_CHAIN: usize = 16;
/// Receives that no credit stands for: a chain that is not yet posted, and as many again for
/// those that a device may lose with a connection.
const SLACK: u32 = 2 * REPOST_CHAIN as u32;

/// Send-queue slots beyond the data's, for updates, probes and closing windows.
pub const CONTROL_SENDS: u32 = 4;
/// Those, and one for each RDMA READ.
pub const EXTRA_SENDS: u32 = CONTROL_SENDS + RENDEZVOUS_SLOTS as u32;

/// From this locked-memory limit on, frames are 4 KiB and the queues take 7 MiB or more. Below it
/// they start at a little over 1 MiB, so that four lanes fit in the usual 8 MiB.
const ROOMY_LIMIT: usize = 128 << 20;
/// The queues grow for a fast link only within this fraction of the locked-memory limit.
const LOCKED_SHARE: usize = 6;

/// The round trip across which the defaults keep a link full: a few switches, and both hosts' polls.
const ROUND_TRIP_MICROS: u64 = 10;
/// Completions and credits come back for half a window at a time, and each half must outlast a
/// round trip with as much to spare.
const ROUND_TRIPS_IN_WINDOW: u64 = 4;
const WINDOW_MIN: u32 = 16;
const WINDOW_MAX: u32 = 512;
const CREDITS_MIN: u32 = 64;
/// The credit pool grows by this many windows, which leaves a hundred busy peers a sixth of one each.
const WINDOWS_IN_POOL: u32 = 16;
const RENDEZVOUS_FROM_MIN: usize = 64 << 10;

/// Bytes in a buffer when memory is short, and how many send buffers there are then.
const SMALL_FRAME: u32 = 2048;
const FEW_SEND_BUFFERS: u32 = 64;

/// The most receives that a queue holds.
const RECEIVES_MAX: u32 = 1 << 16;
/// Bytes in one entry of an adapter's CQ.
const COMPLETION_LEN: usize = 64;

/// What the user has chosen. The rest is worked out.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Chosen {
    /// Bytes in each send and receive buffer.
    pub frame: Option<u32>,
    /// Receive buffers.
    pub receives: Option<u32>,
    /// Unfinished sends at which a QP is backed up.
    pub sends: Option<u32>,
}

/// What the host and its device allow.
#[derive(Debug, Clone, Copy)]
pub struct Capacity {
    /// Bytes a second of the device's fastest port.
    pub link_rate: u64,
    /// The locked-memory limit, if there is one.
    pub locked_memory: Option<usize>,
    /// Requests in one queue of a QP.
    pub qp_depth: u32,
    /// Entries in one CQ.
    pub cq_depth: u32,
    /// Receives in one SRQ; 0 if the device has none.
    pub srq_depth: u32,
}

/// The sizes of one thread's queues on one device. Without an SRQ, each connection has such queues.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Sizes {
    /// Bytes in each send and receive buffer.
    pub frame: u32,
    /// Receive buffers.
    pub receives: u32,
    /// Those that are in the credit pool.
    pub shared_receives: u32,
    /// Send buffers.
    pub send_buffers: u32,
    /// Unfinished sends at which a QP is backed up.
    pub sends: u32,
    /// The most connections that share them.
    pub connections: u32,
    /// Entries in the CQ.
    pub cq_depth: u32,
    /// The default for the most frames that one peer may have on their way here or unread.
    pub credits: u32,
    /// The default for the waiting bytes from which the receiver fetches them.
    pub rendezvous_from: usize,
}

impl Sizes {
    /// Fills the link if the memory allows, and otherwise comes as near as it does.
    pub fn new(chosen: Chosen, capacity: &Capacity) -> Self {
        let mut window = WINDOW_MAX;
        loop {
            let sizes = Self::for_window(window, chosen, capacity);
            let frames = ROUND_TRIPS_IN_WINDOW * bytes_in_flight(capacity) / u64::from(sizes.frame);
            let is_needed = frames > (window / 2).into();
            let fits = (capacity.locked_memory)
                .is_none_or(|limit| sizes.locked_bytes() <= limit / LOCKED_SHARE);
            if window == WINDOW_MIN || is_needed && fits {
                return sizes;
            }
            window /= 2;
        }
    }

    fn for_window(window: u32, chosen: Chosen, capacity: &Capacity) -> Self {
        let is_roomy = (capacity.locked_memory).is_none_or(|limit| limit >= ROOMY_LIMIT);
        let (frame, receives, send_buffers) = match is_roomy {
            true => (4096, 1536, 256),
            false => (SMALL_FRAME, 512, FEW_SEND_BUFFERS),
        };
        let sends = chosen.sends.unwrap_or(window);
        let sends = sends
            .min(capacity.qp_depth.saturating_sub(EXTRA_SENDS))
            .max(1);
        let (send_depth, credits) = (sends + EXTRA_SENDS, window.max(CREDITS_MIN));
        let has_srq = capacity.srq_depth > 0;
        let queue_max = if has_srq {
            capacity.srq_depth
        } else {
            capacity.qp_depth
        };
        let receives_max = queue_max.min(capacity.cq_depth / 2).min(RECEIVES_MAX);
        let base = chosen.receives.unwrap_or(receives).min(receives_max);
        let usable = base.saturating_sub(SLACK);
        let connections = (usable - usable / 5) / RECEIVES_PER_CONNECTION;
        let (receives, send_buffers) = match (has_srq, chosen.receives) {
            (true, Some(_)) => (base, send_buffers),
            (true, None) => (base + WINDOWS_IN_POOL * (window - WINDOW_MIN), send_buffers),
            // A single peer settles on half of the pool.
            (false, _) => (base.min(SLACK + RECEIVES_PER_CONNECTION + 2 * credits), 0),
        };
        let receives = receives.min(receives_max);
        // A failed QP completes every request, signalled or not.
        let room_in_cq = (capacity.cq_depth - receives) / send_depth;
        let sharing = connections
            .min(room_in_cq)
            .min(if has_srq { u32::MAX } else { 1 });
        Self {
            frame: chosen.frame.unwrap_or(frame),
            receives,
            shared_receives: receives.saturating_sub(SLACK + sharing * RECEIVES_PER_CONNECTION),
            send_buffers: send_buffers.max(2 * sends),
            sends,
            connections: if has_srq { sharing } else { connections },
            cq_depth: receives + sharing * send_depth,
            credits,
            // A rendezvous slot takes up to three round trips to come free, and there are four.
            rendezvous_from: (bytes_in_flight(capacity) as usize)
                .next_power_of_two()
                .max(RENDEZVOUS_FROM_MIN),
        }
    }

    /// How many connections to add queues for, when these and any added before hold `existing`.
    /// Enough that the shared buffers cost each little, and that a thread has few CQs to poll.
    pub fn connections_to_add(&self, existing: u32) -> u32 {
        let shared = SLACK + 2 * self.credits + FEW_SEND_BUFFERS.max(2 * self.sends);
        (2 * shared).max(existing / 4)
    }

    /// The sizes of added queues, for up to that many `connections`. Their frames are small, since
    /// each connection reserves three.
    pub fn added(&self, connections: u32, chosen: Chosen, capacity: &Capacity) -> Self {
        let receives_max = (capacity.srq_depth.min(capacity.cq_depth / 2)).min(RECEIVES_MAX);
        let shared_receives = (2 * self.credits).max(connections / 4);
        let shared_receives = shared_receives.min(connections).min(receives_max / 4);
        let connections = connections
            .min((receives_max - SLACK - shared_receives) / RECEIVES_PER_CONNECTION)
            .min((capacity.cq_depth - receives_max) / self.send_depth());
        let receives = SLACK + shared_receives + connections * RECEIVES_PER_CONNECTION;
        Self {
            frame: chosen.frame.unwrap_or(SMALL_FRAME),
            receives,
            shared_receives,
            send_buffers: FEW_SEND_BUFFERS.max(2 * self.sends),
            connections,
            cq_depth: receives + connections * self.send_depth(),
            ..*self
        }
    }

    /// The requests in each QP's send queue.
    pub fn send_depth(&self) -> u32 {
        self.sends + EXTRA_SENDS
    }

    /// About how much memory the buffers and the CQ lock.
    pub fn locked_bytes(&self) -> usize {
        let buffers = self.frame as usize * (self.receives + self.send_buffers) as usize;
        buffers + (self.cq_depth as usize + 1).next_power_of_two() * COMPLETION_LEN
    }
}

/// The bandwidth-delay product.
fn bytes_in_flight(capacity: &Capacity) -> u64 {
    capacity.link_rate * ROUND_TRIP_MICROS / 1_000_000
}

#[cfg(test)]
mod tests {
    use super::*;

    const SLOW: Capacity = Capacity {
        link_rate: 1_250_000_000,
        locked_memory: None,
        qp_depth: 16_000,
        cq_depth: 1 << 22,
        srq_depth: 16_000,
    };
    const EDR: Capacity = Capacity {
        link_rate: 12_500_000_000,
        ..SLOW
    };

    fn sizes(capacity: Capacity) -> Sizes {
        Sizes::new(Chosen::default(), &capacity)
    }

    #[test]
    fn four_tight_threads_and_their_completion_queues_leave_a_third_of_8_mib() {
        let locked_memory = Some(8 << 20);
        for link in [SLOW, EDR] {
            let sizes = sizes(Capacity {
                locked_memory,
                ..link
            });
            assert!(4 * sizes.locked_bytes() <= (8 << 20) * 7 / 10);
            assert_eq!(sizes.connections, 128);
        }
    }

    #[test]
    fn a_small_completion_queue_limits_the_connections() {
        assert_eq!(sizes(SLOW).connections, 401);
        let sizes = sizes(Capacity {
            cq_depth: 4096,
            ..SLOW
        });
        assert!(sizes.cq_depth <= 4096);
        assert_eq!(sizes.connections, (4096 - 1536) / 24);
    }

    #[test]
    fn the_window_follows_the_link_within_the_memory_allowed() {
        let window = |link_rate, locked_memory| {
            let sizes = sizes(Capacity {
                link_rate,
                locked_memory,
                ..SLOW
            });
            (
                sizes.sends,
                sizes.credits,
                sizes.receives,
                sizes.rendezvous_from >> 10,
            )
        };
        assert_eq!(window(0, None), (16, 64, 1536, 64));
        assert_eq!(window(SLOW.link_rate, None), (16, 64, 1536, 64));
        assert_eq!(window(EDR.link_rate, None), (128, 128, 3328, 128));
        assert_eq!(window(EDR.link_rate, Some(64 << 20)), (128, 128, 2304, 128));
        assert_eq!(window(4 * EDR.link_rate, None), (512, 512, 9472, 512));
    }

    #[test]
    fn every_choice_fits_every_device() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..10_000 {
            let capacity = Capacity {
                link_rate: rng.u64(..100_000_000_000),
                locked_memory: rng.bool().then(|| 1 << rng.u32(16..32)),
                qp_depth: 1 << rng.u32(8..16),
                cq_depth: 1 << rng.u32(12..23),
                srq_depth: rng.u32(..2) << rng.u32(8..16),
            };
            let chosen = Chosen {
                frame: None,
                receives: rng.bool().then(|| rng.u32(64..=65_536)),
                sends: rng.bool().then(|| rng.u32(2..=1024)),
            };
            let first = Sizes::new(chosen, &capacity);
            assert_fits(&first, &capacity);
            if capacity.srq_depth > 0 {
                let connections = first.connections_to_add(rng.u32(..65_536)) >> rng.u32(..4);
                assert_fits(&first.added(connections, chosen, &capacity), &capacity);
            }
        }
    }

    fn assert_fits(sizes: &Sizes, capacity: &Capacity) {
        let (sharing, queue) = match capacity.srq_depth {
            0 => (1, capacity.qp_depth),
            depth => (sizes.connections, depth),
        };
        let promised = sharing * RECEIVES_PER_CONNECTION + sizes.shared_receives + SLACK;
        assert!(
            sizes.connections > 0 && promised == sizes.receives,
            "{sizes:?}"
        );
        assert!(sizes.receives <= queue && sizes.send_depth() <= capacity.qp_depth);
        assert!(sizes.receives + sharing * sizes.send_depth() <= sizes.cq_depth);
        assert!(sizes.cq_depth <= capacity.cq_depth);
    }

    #[test]
    fn added_queues_cost_a_connection_under_8_kib_and_stay_few() {
        for link_rate in [SLOW.link_rate, EDR.link_rate, 4 * EDR.link_rate] {
            let capacity = Capacity { link_rate, ..SLOW };
            let first = sizes(capacity);
            let (mut existing, mut sets) = (first.connections, 1);
            while existing < 10_000 {
                let wanted = first.connections_to_add(existing);
                let added = first.added(wanted, Chosen::default(), &capacity);
                let bytes = added.frame * (added.receives + added.send_buffers);
                assert!(bytes / added.connections < 8 << 10, "{added:?}");
                (existing, sets) = (existing + added.connections, sets + 1);
            }
            assert!(sets <= 13, "{sets}");
        }
    }
}
