# Writes the files that test_read_r.py reads. Run `Rscript generate.R` here; it needs bit64.
values <- array(as.numeric(0:23), c(2, 3, 4))

named_dim <- array(values, c(site = 2, depth = 3, day = 4))
partly_named <- named_dim
dimnames(partly_named) <- list(station = c("b", "a"), seq(0.1, 0.3, 0.1), NULL)
descending <- 24:1
dim(descending) <- c(2, 3, 4)
counts <- bit64::as.integer64(c(1, -2, NA, 2^40, 5, 6))
dim(counts) <- c(2, 3)
latin1 <- matrix(1:4, 2, dimnames = list(iconv(c("\u00e9", "a"), "UTF-8", "latin1"), NULL))
repeated <- list(run = values, run = 2 * values)
save(named_dim, partly_named, descending, counts, latin1, repeated, file = "arrays.rda")
saveRDS(values, "ascii.rds", ascii = TRUE)

frame <- data.frame(
  subject = bit64::as.integer64(rep(c("9007199254740993", "9007199254740992"), each = 3)),
  visit = factor(rep(c("late", "pre", "early"), 2), c("pre", "unused", "early", "late")),
  dose = ordered(rep(c("high", "low", "mid"), 2), c("low", "mid", "high")),
  elapsed = as.difftime(rep(c(90, 5, 30), 2), units = "mins"),
  day = as.Date("2024-01-01") + c(2, 0, 1),
  count = bit64::as.integer64(c(1, 2, NA, 4, 5, 2^40)),
  level = c(1.5, 2.5, 3.5, 4.5, 5.5, NA)
)
frame$group <- factor(c("a", NA, "b", "a", "b", NA), exclude = NULL)
frame$nested <- as.list(1:6)
frame$spectra <- matrix(1:12, 6)
class(frame) <- c("tbl_df", "tbl", "data.frame")
saveRDS(frame, "frame.rds")

# Objects that a session leaves in a workspace beside the data.
set.seed(0)
measurements <- expand.grid(site = 1:2, day = 1:3)
measurements$level <- c(1, 4, 2, 8, 5, 7)
model <- lm(level ~ site + day, measurements)
bytes <- structure(as.raw(1:5), note = "header")
closure <- (function(unused, used) { force(used); function() used })(stop("unevaluated"), 1)
compiled <- compiler::cmpfun(function(x, n = 2) for (i in 1:n) x <- c(x, function(y = 1) y))
base_function <- base::nrow
package_function <- stats::median
package <- as.environment("package:stats")
environment <- list2env(list(a = 1))
connection <- stdin()
setClass("Instrument", representation(gain = "numeric"))
instrument <- new("Instrument", gain = 2)
text <- as.character(c(1L, NA))
empty <- data.frame()
timestamp <- as.POSIXlt("2024-01-01", "UTC")
unrelated <- c(
  "model", "bytes", "closure", "compiled", "base_function", "package_function", "package",
  "environment", "connection", "instrument", "text", "empty", "timestamp", ".Random.seed"
)
signal <- matrix(as.numeric(1:6), 2)
save(list = c(unrelated, "measurements", "signal"), file = "workspace.rda", compress = "xz")
save(model, measurements, instrument, file = "no_array.rda", compress = "bzip2")
