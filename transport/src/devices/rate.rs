//! Link speeds and widths.

use std::fmt;

/// The speed of one lane of a link. Ethernet ports report whichever comes nearest.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Speed {
    /// 2.5 Gb/s, of which 2 are data.
    Sdr,
    /// 5 Gb/s, of which 4 are data.
    Ddr,
    /// 10 Gb/s, of which 8 are data.
    Qdr,
    /// 10 Gb/s of data: QDR's nominal rate with FDR's encoding.
    Fdr10,
    /// 14 Gb/s, of which 13.64 are data.
    Fdr,
    /// 25 Gb/s of data.
    Edr,
    /// 50 Gb/s of data.
    Hdr,
    /// 100 Gb/s of data.
    Ndr,
}

impl Speed {
    /// Its name, and its nominal and data rates in Gb/s.
    fn facts(self) -> (&'static str, f64, f64) {
        match self {
            Self::Sdr => ("SDR", 2.5, 2.0),
            Self::Ddr => ("DDR", 5.0, 4.0),
            Self::Qdr => ("QDR", 10.0, 8.0),
            Self::Fdr10 => ("FDR10", 10.0, 10.0),
            Self::Fdr => ("FDR", 14.0, 14.0625 * 64.0 / 66.0),
            Self::Edr => ("EDR", 25.0, 25.0),
            Self::Hdr => ("HDR", 50.0, 50.0),
            Self::Ndr => ("NDR", 100.0, 100.0),
        }
    }
}

/// A link's speed and width. It displays as `56 Gb/s (4X FDR)`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Rate {
    /// The speed of each lane.
    pub speed: Speed,
    /// How many lanes there are.
    pub width: u8,
}

impl Rate {
    /// Reads a port's `active_speed` and `active_width`.
    #[cfg(any(feature = "rdma", test))]
    pub(super) fn from_codes(speed: u8, width: u8) -> Option<Self> {
        use Speed::*;
        let bit = |code: u8| code.is_power_of_two().then(|| code.ilog2() as usize);
        Some(Self {
            speed: [Sdr, Ddr, Qdr, Fdr10, Fdr, Edr, Hdr, Ndr][bit(speed)?],
            width: *[1, 4, 8, 12, 2].get(bit(width)?)?,
        })
    }

    /// The rate that the link is sold as, in Gb/s.
    pub fn nominal_gbps(self) -> f64 {
        self.speed.facts().1 * f64::from(self.width)
    }

    /// What an InfiniBand link's encoding leaves for packets, in Gb/s.
    pub fn data_gbps(self) -> f64 {
        self.speed.facts().2 * f64::from(self.width)
    }
}

impl fmt::Display for Speed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.facts().0)
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} Gb/s ({}X {})",
            self.nominal_gbps(),
            self.width,
            self.speed
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_every_speed_and_width() {
        for (speed, width, text, data_gbps) in [
            (1, 1, "2.5 Gb/s (1X SDR)", 2.0),
            (2, 8, "60 Gb/s (12X DDR)", 48.0),
            (4, 2, "40 Gb/s (4X QDR)", 32.0),
            (8, 2, "40 Gb/s (4X FDR10)", 40.0),
            (16, 2, "56 Gb/s (4X FDR)", 54.55),
            (32, 4, "200 Gb/s (8X EDR)", 200.0),
            (64, 16, "100 Gb/s (2X HDR)", 100.0),
            (128, 2, "400 Gb/s (4X NDR)", 400.0),
        ] {
            let rate = Rate::from_codes(speed, width).unwrap();
            assert_eq!(rate.to_string(), text);
            assert!((rate.data_gbps() - data_gbps).abs() < 0.01, "{text}");
        }
    }

    #[test]
    fn an_unknown_code_gives_no_rate() {
        for (speed, width) in [(0, 2), (3, 2), (4, 0), (4, 32)] {
            assert_eq!(Rate::from_codes(speed, width), None);
        }
    }
}
