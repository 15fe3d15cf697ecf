//! Tests of the filter and the model.
